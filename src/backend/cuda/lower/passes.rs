//! The passes over full-size tensors.

use super::builder::{Lowering, make_instruction, make_row_major_operand};
use super::executable::ABSENT;
use super::tiles::{TileLimits, Tiling};
use crate::backend::cuda::abi::{
    Base, FIRST_RULE_SCALAR, Instruction, NORM_TILE, Opcode, Operand, RANK_CHUNK,
};
use crate::backend::cuda::driver::Kernel;
use crate::dtype::Dtype;
use crate::ir::{FusedUpdate, Project, Update, reductions};

/// For a tensor that is seen as one row.
const FLAT_TILES: TileLimits = TileLimits { max_size: [1, 65536], multiple: [1, 8192] };
const NORM_TILES: TileLimits = TileLimits { max_size: [NORM_TILE / 2, NORM_TILE], multiple: [16, 128] };
const PROJECT_TILES: TileLimits = TileLimits { max_size: [1024, 512], multiple: [16, 64] };
const UPDATE_TILES: TileLimits = TileLimits { max_size: [256, 256], multiple: [16, 32] };

impl Lowering<'_> {
    fn allocate_partial_reductions(&mut self, index: usize, len: usize, parts: usize) -> Operand {
        self.allocate_partial_sums(
            make_row_major_operand(Base::Reductions, index * size_of::<f64>(), 1, Dtype::F64),
            len,
            parts,
        )
    }

    pub(super) fn get_shape(&self) -> [usize; 2] {
        [self.program.matrix_shape.rows, self.program.matrix_shape.columns]
    }

    /// One of three kernels: for TF32, for f32 and for f64.
    fn select_kernel(&self, [tf32, single, double]: [Kernel; 3]) -> Kernel {
        match self.program.matrix_shape.compute_dtype {
            Dtype::F64 => double,
            _ if self.target.tf32 => tf32,
            _ => single,
        }
    }

    fn select_tiling(&self, limits: TileLimits) -> Tiling {
        Tiling::new(self.get_shape(), limits, self.target.multiprocessor_count)
    }

    fn make_tiled_action(&self, opcode: Opcode, tiling: &Tiling) -> Instruction {
        Instruction {
            tile: tiling.tile.map(|len| len as u32),
            ..make_instruction(opcode, self.program.matrix_shape.compute_dtype, [0; 3])
        }
    }

    pub(super) fn lower_norms(&mut self) {
        let [rows, columns] = self.get_shape();
        let (limits, single, double) = match rows == 1 && !self.program.needs_row_and_column_sums {
            true => (FLAT_TILES, Kernel::TotalNormF32, Kernel::TotalNormF64),
            false => (NORM_TILES, Kernel::MatrixNormsF32, Kernel::MatrixNormsF64),
        };
        let tiling = self.select_tiling(limits);
        let task_count = tiling.get_task_count();
        let mut operands = [
            self.allocate_partial_reductions(reductions::GRADIENT_SQUARED_NORM, 1, task_count),
            ABSENT,
            ABSENT,
        ];
        if self.program.needs_row_and_column_sums {
            operands[1] =
                self.allocate_partial_reductions(reductions::ROW_AND_COLUMN_SUMS, rows, tiling.counts[1]);
            operands[2] = self.allocate_partial_reductions(
                reductions::ROW_AND_COLUMN_SUMS + rows,
                columns,
                tiling.counts[0],
            );
        }
        let measure = self.make_tiled_action(Opcode::ComputeNorms, &tiling);
        self.push_launch(self.select_kernel([single, single, double]), task_count, measure, &operands);
        self.finish_sums();
    }

    pub(super) fn lower_project(&mut self, op: &Project) {
        let tiling = self.select_tiling(PROJECT_TILES);
        let sides = [op.onto_rows, op.onto_columns];
        let chunks = sides
            .iter()
            .flatten()
            .map(|side| side.factor.columns.len.div_ceil(RANK_CHUNK))
            .fold(1, usize::max);
        let task_count = tiling.get_task_count() * chunks;
        let squared_norm = self.allocate_partial_sums(self.get_operand(op.squared_norm), 1, task_count);
        let mut operands = vec![squared_norm, self.get_operand(op.x.rows), self.get_operand(op.x.columns)];
        operands
            .extend(sides.iter().rev().map(|side| self.get_optional_operand(side.map(|side| side.factor))));
        for (side, parts) in sides.into_iter().zip([tiling.counts[1], tiling.counts[0]]) {
            let product = side.map(|side| side.product);
            operands.push(product.map_or(ABSENT, |product| {
                self.allocate_partial_sums(self.get_operand(product), product.len(), parts)
            }));
        }

        let kernel = self.select_kernel([Kernel::ProjectTf32, Kernel::ProjectF32, Kernel::ProjectF64]);
        self.push_launch(
            kernel,
            task_count,
            Instruction { depth: chunks as i64, ..self.make_tiled_action(Opcode::Project, &tiling) },
            &operands,
        );
    }

    pub(super) fn lower_update(&mut self, op: &Update) {
        assert!(op.terms.len() <= 2);
        let tiling = self.select_tiling(UPDATE_TILES);
        let task_count = tiling.get_task_count();
        let mut operands =
            vec![self.allocate_partial_reductions(reductions::UPDATE_SQUARED_NORM, 1, task_count)];
        let scales = op.gradient.map(|term| (term.x.rows, term.x.columns));
        for pair in [scales, op.gains, op.terms.first().copied(), op.terms.get(1).copied()] {
            operands.extend(
                [pair.map(|pair| pair.0), pair.map(|pair| pair.1)]
                    .map(|view| self.get_optional_operand(view)),
            );
        }
        operands.push(self.get_optional_operand(op.gradient.map(|term| term.threshold)));
        let update = Instruction { scalar: op.limit, ..self.make_tiled_action(Opcode::Update, &tiling) };
        self.push_launch(
            self.select_kernel([Kernel::UpdateTf32, Kernel::UpdateF32, Kernel::UpdateF64]),
            task_count,
            update,
            &operands,
        );
    }

    pub(super) fn lower_fused_update(&mut self, op: FusedUpdate) {
        let (opcode, scalar, moments) = match op {
            FusedUpdate::Adam { mean, variance, gradient_limit } => {
                (Opcode::Adam, gradient_limit, [Some(mean), Some(variance)])
            }
            FusedUpdate::Momentum { velocity, nesterov, limit, .. } => {
                (if nesterov { Opcode::Nesterov } else { Opcode::Momentum }, limit, [Some(velocity), None])
            }
        };
        let tiling = self.select_tiling(FLAT_TILES);
        let task_count = tiling.get_task_count();
        let squared_norm = self.allocate_partial_reductions(reductions::UPDATE_SQUARED_NORM, 1, task_count);
        let operands =
            [squared_norm, self.get_optional_operand(moments[0]), self.get_optional_operand(moments[1])];
        let kernel = self.select_kernel(match op {
            FusedUpdate::Adam { .. } => [Kernel::AdamF32, Kernel::AdamF32, Kernel::AdamF64],
            FusedUpdate::Momentum { .. } => [Kernel::MomentumF32, Kernel::MomentumF32, Kernel::MomentumF64],
        });
        let depth = match op {
            FusedUpdate::Adam { .. } => 0,
            FusedUpdate::Momentum { dampening, .. } => (FIRST_RULE_SCALAR + dampening as usize) as i64,
        };
        self.push_launch(
            kernel,
            task_count,
            Instruction { scalar, depth, ..self.make_tiled_action(opcode, &tiling) },
            &operands,
        );
    }
}
