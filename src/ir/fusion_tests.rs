//! Runs random programs on hashes in place of numbers: once in program order with a buffer for each array, and once
//! fused, with shared buffers and the rows of each loop in a random order. A missed dependency changes the state.

use std::collections::HashMap;

use super::fusion::{StageKind, fuse_loops};
use super::*;
use crate::random::mix_key;

const LONG: usize = 5;

/// Memory by byte address. State arrays start above the scratch.
struct Machine<'a> {
    program: &'a Program,
    scratch_offsets: Vec<usize>,
    memory: HashMap<usize, u64>,
}

impl Machine<'_> {
    fn get_address(&self, view: View, row: usize, column: usize) -> usize {
        let start = match self.program.arrays[view.array].storage {
            Storage::Scratch => self.scratch_offsets[view.array],
            _ => (view.array + 1) << 32,
        };
        let index = row % view.rows.len * view.row_stride + column % view.columns.len * view.column_stride;
        start + (view.offset + index) * view.dtype.size()
    }

    fn load(&self, view: View, row: usize, column: usize) -> u64 {
        let address = self.get_address(view, row, column);
        self.memory.get(&address).copied().unwrap_or(address as u64)
    }

    /// Runs one row of an operation's loop. It adds to `sums`, by element, if the loop reduces.
    fn run_row(&mut self, op: &Op, row: usize, is_reduction: bool, sums: &mut HashMap<usize, u64>) {
        let target = op.get_outputs()[0];
        let mut results = Vec::new();
        match op {
            Op::Elementwise(expr, _) => results.extend((0..expr.columns.len).map(|column| {
                (row, column, expr.get_views().map(|view| self.load(view, row, column)).fold(1, mix_key))
            })),
            Op::MatMul(op) => {
                let multiply = |i, k, j| mix_key(self.load(op.left, i, k), self.load(op.right, k, j));
                for j in 0..target.columns.len {
                    if is_reduction {
                        results.extend((0..target.rows.len).map(|i| (i, j, multiply(i, row, j))));
                    } else {
                        let terms = (0..op.left.columns.len).map(|k| multiply(row, k, j));
                        results.push((row, j, terms.fold(0, u64::wrapping_add)));
                    }
                }
            }
            _ => unreachable!("the programs have no other operations"),
        }
        for (row, column, result) in results {
            let address = self.get_address(target, row, column);
            if is_reduction {
                sums.entry(address).and_modify(|sum| *sum = sum.wrapping_add(result)).or_insert(result);
            } else {
                self.memory.insert(address, result);
            }
        }
    }

    fn run_loop(&mut self, members: &[fusion::FusedOp], rows: &[usize]) {
        let mut sums = HashMap::new();
        for &row in rows {
            for member in members {
                self.run_row(&self.program.ops[member.op].1, row, member.sum.is_some(), &mut sums);
            }
        }
        self.memory.extend(sums);
    }

    fn into_state(mut self) -> HashMap<usize, u64> {
        self.memory.retain(|address, _| address >> 32 != 0);
        self.memory
    }
}

fn build_random_program(rng: &mut fastrand::Rng) -> Program {
    let mut ir = Builder::new(MatrixShape::new(LONG, 2, Dtype::F64));
    let mut arrays: Vec<View> = [[LONG, LONG], [LONG, 2], [LONG, 1], [2, 2], [1, 1]]
        .map(|[rows, columns]| ir.add_state("state", Dim::fixed(rows), Dim::fixed(columns), Dtype::F64))
        .into();
    for _ in 0..120 {
        let [a, b] = [(); 2].map(|()| match (arrays[rng.usize(..arrays.len())], rng.u8(..8)) {
            (view, 0 | 1) => view.t(),
            (view, 2) => view.take_first(),
            (view, 3) if view.rows == view.columns => view.diagonal(),
            (view, _) => view,
        });
        let is_broadcastable =
            [(a.rows, b.rows), (a.columns, b.columns)].iter().all(|(x, y)| x == y || y.len == 1);
        match rng.u8(..6) {
            0 => arrays.push(ir.reduce_sum(a)),
            1 | 2 if a.columns == b.rows => arrays.push(ir.matmul(a, b)),
            3 if is_broadcastable => arrays.push(ir.eval(a + b)),
            _ if is_broadcastable && a.array != b.array => _ = ir.assign(a, a + b),
            _ => {}
        }
    }
    for view in arrays.into_iter().filter(|_| rng.bool()) {
        let copy = ir.add_state("copy", view.rows, view.columns, view.dtype);
        ir.assign(copy, view);
    }
    ir.finish()
}

#[test]
fn fused_loops_with_shared_buffers_compute_what_the_program_does() {
    let mut rng = fastrand::Rng::with_seed(0);
    for _ in 0..300 {
        let program = &build_random_program(&mut rng);
        let scratch_offsets = (0..program.arrays.len()).map(|index| index << 10).collect();
        let mut expected = Machine { program, scratch_offsets, memory: HashMap::new() };
        for (index, (_, op)) in program.ops.iter().enumerate() {
            let shape = fusion::get_loop_shape(op, |_, _| true).unwrap();
            expected
                .run_loop(&[fusion::FusedOp { op: index, sum: shape.sum }], &Vec::from_iter(0..shape.len));
        }

        let stages = fuse_loops(program, |_, _| true);
        let mut allocator = BufferAllocator::new(program, stages.iter().enumerate());
        stages.iter().enumerate().for_each(|(index, stage)| allocator.begin_stage(index, stage));
        let mut actual = Machine { program, scratch_offsets: allocator.offsets, memory: HashMap::new() };
        for stage in &stages {
            let StageKind::FusedLoop { len, members } = &stage.kind else {
                panic!("every operation is thin")
            };
            let mut rows = Vec::from_iter(0..*len);
            rng.shuffle(&mut rows);
            actual.run_loop(members, &rows);
        }
        assert!(stages.len() < program.ops.len(), "nothing was fused in\n{program}");
        assert!(actual.into_state() == expected.into_state(), "the results differ for\n{program}");
    }
}

#[test]
fn a_chain_of_temporaries_needs_two_buffers() {
    let mut ir = Builder::new(MatrixShape::new(16, 16, Dtype::F32));
    let gradient = ir.eval(ir.load_gradient());
    (0..6).fold(gradient, |matrix, _| ir.compute_gram(matrix));
    let program = ir.finish();
    let stages = fuse_loops(&program, |_, _| false);
    let mut allocator = BufferAllocator::new(&program, stages.iter().enumerate());
    stages.iter().enumerate().for_each(|(index, stage)| allocator.begin_stage(index, stage));
    assert_eq!(allocator.bytes, 2 * 16 * 16 * 4);
}
