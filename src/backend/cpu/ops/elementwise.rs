//! Evaluates an expression on chunks that fit the L1 cache, one instruction at a time.

use std::ops::Range;

use pulp::Simd;

use super::codes::CodeRow;
use super::pass::ElementwisePass;
use super::update::{WeightUpdate, WeightWriter};
use crate::backend::cpu::context::MatrixContext;
use crate::backend::cpu::task::{CHUNK_LEN, ThreadBuffers};
use crate::backend::cpu::tensor::TileRange;
use crate::backend::cpu::tensor::panel::{Panel, StridedLine};
use crate::ir::{Binary, Dim, Expr, ExprOp, FLUSH_THRESHOLD, MAX_STACK_DEPTH, Sink, Unary, View};
use crate::linalg::simd::{Real, SimdVector, iter_covering_offsets, narrow_arch, vectorize};
use crate::linalg::strided::Strided;
use crate::parallel::partition::split_tiles;
use crate::random::sample_gaussian;

/// The stride of the stack's buffers. The padding absorbs vector stores past the end of a chunk.
const BUFFER_LEN: usize = CHUNK_LEN + 16;

#[derive(Clone, Copy)]
enum StackValue<T> {
    Scalar(f64),
    /// The chunk's elements, row-major. It can be read up to the next full vector.
    Elements(*const T),
}
use StackValue::{Elements, Scalar};

/// Consecutive full rows of an expression, or part of one row.
struct Chunk {
    rows: Range<usize>,
    columns: Range<usize>,
}

impl Chunk {
    fn get_tile(&self) -> TileRange {
        [self.rows.clone(), self.columns.clone()]
    }

    fn len(&self) -> usize {
        self.rows.len() * self.columns.len()
    }
}

/// Evaluates `rows` of the expression. Sums across rows are added to `partial`.
///
/// # Safety
/// The rows must exist, no other task may write them, and `partial` must fit the sink's sums.
pub unsafe fn run<T: Real>(
    context: &MatrixContext,
    expr: &Expr,
    sink: &Sink,
    rows: Range<usize>,
    partial: *mut f64,
    buffers: ThreadBuffers,
) {
    if let Sink::Store(target) = sink
        && target.is_scalar()
        && let Some(x) = evaluate_scalar(context, expr)
    {
        // SAFETY: `target` has one element, which this task owns.
        return unsafe {
            get_scalar_panel(context, target).store(0, 0, SimdVector::splat(pulp::Scalar::new(), x), None)
        };
    }
    let width = expr.columns.len.clamp(1, CHUNK_LEN);
    // A multiple of 16 rows makes full vectors at any width.
    let height = if CHUNK_LEN / width >= 16 { CHUNK_LEN / width / 16 * 16 } else { CHUNK_LEN / width };
    let stack = buffers.get_tile::<T>(MAX_STACK_DEPTH * BUFFER_LEN);
    let narrow_simd = narrow_arch(context.tasks.arch, width * size_of::<T>()).filter(|_| width > 1);
    vectorize!(narrow_simd.unwrap_or(context.tasks.arch), |simd| for [rows, columns] in
        split_tiles([rows, 0..expr.columns.len], [height, width])
    {
        let interpreter = Interpreter { context, simd, chunk: Chunk { rows, columns }, stack };
        // SAFETY: the verifier checked every operand's shape against the expression's.
        unsafe {
            let target = if let Sink::Store(target) = sink { interpreter.get_in_place(target) } else { None };
            let result = interpreter.evaluate(expr, target);
            interpreter.write_sink(result, sink, partial, buffers);
        }
    })
}

fn get_scalar_panel(context: &MatrixContext, view: &View) -> Panel {
    Panel { start: context.get_address(view), dtype: view.dtype, row_stride: 0 }
}

/// The value of an instruction that takes no operands, if it is a scalar.
#[inline(always)]
fn evaluate_scalar_leaf(context: &MatrixContext, instruction: &ExprOp) -> Option<f64> {
    match instruction {
        ExprOp::Constant(x) => Some(*x),
        ExprOp::Input(input) => Some(context.get_input(*input)),
        ExprOp::RuleScalar(scalar) => Some(context.get_rule_scalar(*scalar)),
        ExprOp::Load(view) if view.is_scalar() => {
            // SAFETY: a scalar has its one element.
            Some(unsafe { get_scalar_panel(context, view).load::<f64, _>(pulp::Scalar::new(), 0, 0) }.sum())
        }
        _ => None,
    }
}

/// Evaluates an expression if it has only scalars. Half of them do, and on a small matrix their overhead matters.
fn evaluate_scalar(context: &MatrixContext, expr: &Expr) -> Option<f64> {
    let mut stack = [0.0; MAX_STACK_DEPTH];
    let mut depth = 0;
    for instruction in &expr.code {
        depth -= instruction.get_arity();
        stack[depth] = match *instruction {
            ExprOp::Unary(op) => op.apply(stack[depth]),
            ExprOp::Binary(op) => op.apply(stack[depth], stack[depth + 1]),
            _ => evaluate_scalar_leaf(context, instruction)?,
        };
        depth += 1;
    }
    Some(stack[0])
}

struct Interpreter<'a, T, S> {
    context: &'a MatrixContext<'a>,
    simd: S,
    chunk: Chunk,
    stack: *mut T,
}

impl<T: Real, S: Simd> Interpreter<'_, T, S> {
    const LANES: usize = SimdVector::<T, S>::LEN;

    /// A row of the chunk in `view`, which is repeated along any side of length one.
    #[inline(always)]
    fn get_lines(&self, view: &View) -> impl Fn(usize) -> StridedLine + use<T, S> {
        let row_stride = if view.rows == Dim::ONE { 0 } else { view.row_stride };
        let stride = if view.columns == Dim::ONE { 0 } else { view.column_stride };
        let dtype = view.dtype;
        let size = view.dtype.size();
        let start = self.context.get_address(view).add(self.chunk.columns.start * stride * size);
        #[inline(always)]
        move |row| StridedLine { start: start.add(row * row_stride * size), dtype, stride: stride as isize }
    }

    /// The whole chunk in `view`, if it is a single line.
    #[inline(always)]
    fn get_flat_line(&self, view: &View) -> Option<StridedLine> {
        let line = self.get_lines(view)(self.chunk.rows.start);
        let width = self.chunk.columns.len();
        let row_stride = if view.rows == Dim::ONE { 0 } else { view.row_stride as isize };
        if width == 1 {
            return Some(StridedLine { stride: row_stride, ..line });
        }
        (self.chunk.rows.len() == 1 || row_stride == width as isize * line.stride).then_some(line)
    }

    /// The chunk in `view`, if it is contiguous, has type `T` and is a multiple of the vector length.
    #[inline(always)]
    fn get_in_place(&self, view: &View) -> Option<*mut T> {
        let line = self.get_flat_line(view)?;
        (line.stride == 1 && line.dtype == T::DTYPE && self.chunk.len().is_multiple_of(Self::LANES))
            .then(|| line.start.cast())
    }

    /// # Safety
    /// The chunk must be inside `view`, and `buffer` must have [`BUFFER_LEN`] elements.
    #[inline(always)]
    unsafe fn load(&self, view: &View, buffer: *mut T) -> StackValue<T> {
        let width = self.chunk.columns.len();
        let len = self.chunk.len();
        // SAFETY: the chunk is inside `view`. A vector store may pass the end of a row in the
        // buffer: the next row overwrites the excess, and padding follows the last row.
        unsafe {
            if let Some(elements) = self.get_in_place(view) {
                return Elements(elements);
            } else if let Some(line) = self.get_flat_line(view).filter(|line| line.stride != 0) {
                line.read(self.simd, buffer, len);
                return Elements(buffer);
            }
            let lines = self.get_lines(view);
            let first_line = lines(self.chunk.rows.start);
            let rows = (0..len).step_by(width).zip(self.chunk.rows.clone());
            if view.rows == Dim::ONE {
                first_line.read(self.simd, buffer, width);
                let mut filled_len = width;
                while filled_len < len {
                    buffer.copy_to_nonoverlapping(buffer.add(filled_len), filled_len.min(len - filled_len));
                    filled_len *= 2;
                }
            } else if first_line.stride == 0 {
                for (offset, row) in rows {
                    let x = lines(row).as_column().load::<T, _>(pulp::Scalar::new(), 0, 0);
                    self.fill(buffer.add(offset), width, x.sum());
                }
            } else {
                for (offset, row) in rows {
                    lines(row).read(self.simd, buffer.add(offset), width);
                }
            }
        }
        Elements(buffer)
    }

    /// # Safety
    /// `out` must be writable for `len` elements, rounded up to a full vector.
    #[inline(always)]
    unsafe fn fill(&self, out: *mut T, len: usize, x: T) {
        for offset in (0..len).step_by(Self::LANES) {
            // SAFETY: `out` is padded to a full vector.
            unsafe { SimdVector::splat(self.simd, x).store(out.add(offset)) };
        }
    }

    /// The last instruction writes to `target`, if there is one.
    ///
    /// # Safety
    /// The chunk must be inside every operand of `expr`, and `target` must hold the chunk, padded to a full vector.
    #[inline(always)]
    unsafe fn evaluate(&self, expr: &Expr, target: Option<*mut T>) -> *const T {
        let context = self.context;
        let len = self.chunk.len();
        let mut stack = [Scalar(0.0); MAX_STACK_DEPTH];
        let mut depth = 0;
        // SAFETY: a buffer holds a chunk, and the verifier checked the stack's depth.
        unsafe {
            for (position, instruction) in expr.code.iter().enumerate() {
                depth -= instruction.get_arity();
                let buffer = self.stack.add(depth * BUFFER_LEN);
                let out = target.filter(|_| position + 1 == expr.code.len()).unwrap_or(buffer);
                stack[depth] = match *instruction {
                    _ if let Some(x) = evaluate_scalar_leaf(context, instruction) => Scalar(x),
                    ExprOp::Constant(_) | ExprOp::Input(_) | ExprOp::RuleScalar(_) => {
                        unreachable!("`evaluate_scalar_leaf` handles scalar instructions")
                    }
                    ExprOp::Load(ref view) => self.load(view, buffer),
                    ExprOp::Gradient => {
                        context.gradient.gather(&self.chunk.get_tile(), out);
                        Elements(out)
                    }
                    ExprOp::Weights => {
                        let weights = context
                            .get_destination()
                            .weights
                            .expect("validation requires weights for this rule");
                        weights.gather(&self.chunk.get_tile(), out);
                        Elements(out)
                    }
                    ExprOp::Gaussian { stream, fresh } => {
                        let key = context.compute_random_key(stream, fresh);
                        let row_offset = context.program.matrix_shape.get_global_offset(expr.rows);
                        let first = ((row_offset + self.chunk.rows.start) * expr.columns.len
                            + self.chunk.columns.start) as u32;
                        for (index, out) in std::slice::from_raw_parts_mut(out, len).iter_mut().enumerate() {
                            *out = T::from_f32(sample_gaussian(key, first.wrapping_add(index as u32)));
                        }
                        Elements(out)
                    }
                    ExprOp::Decode(codes) => {
                        let Chunk { rows, columns } = &self.chunk;
                        let results = std::slice::from_raw_parts_mut(out, len).chunks_mut(columns.len());
                        for (row, results) in rows.clone().zip(results) {
                            CodeRow::new(context, codes, row, columns).decode(results);
                        }
                        Elements(out)
                    }
                    ExprOp::Unary(op) => self.apply_unary(op, stack[depth], out),
                    ExprOp::Binary(op) => self.apply_binary(op, stack[depth], stack[depth + 1], out),
                };
                depth += 1;
            }
            match stack[0] {
                Elements(elements) => elements,
                Scalar(x) => {
                    self.fill(self.stack, len, T::from_f64(x));
                    self.stack
                }
            }
        }
    }

    /// # Safety
    /// `operand` and `out` must hold the chunk, padded to a full vector.
    #[inline(always)]
    unsafe fn apply_unary(&self, op: Unary, operand: StackValue<T>, out: *mut T) -> StackValue<T> {
        let simd = self.simd;
        let elements = match operand {
            Scalar(x) => return Scalar(op.apply(x)),
            Elements(elements) => elements,
        };
        macro_rules! apply {
            (|$x:ident| $result:expr) => {
                for offset in (0..self.chunk.len()).step_by(Self::LANES) {
                    // SAFETY: both hold full vectors.
                    unsafe {
                        let $x = SimdVector::<T, S>::load(simd, elements.add(offset));
                        $result.store(out.add(offset));
                    }
                }
            };
        }
        let [zero, one] = [SimdVector::splat_f64(simd, 0.0), SimdVector::splat_f64(simd, 1.0)];
        match op {
            Unary::Abs => apply!(|x| x.abs()),
            Unary::Square => apply!(|x| x * x),
            Unary::Sqrt => apply!(|x| x.sqrt()),
            Unary::IsPositive => apply!(|x| x.select_if_greater(zero, one)),
            Unary::Flush => {
                apply!(|x| x.abs().select_if_greater(SimdVector::splat_f64(simd, FLUSH_THRESHOLD), x))
            }
        }
        Elements(out)
    }

    /// # Safety
    /// `left`, `right` and `out` must hold the chunk, padded to a full vector.
    #[inline(always)]
    unsafe fn apply_binary(
        &self,
        op: Binary,
        left: StackValue<T>,
        right: StackValue<T>,
        out: *mut T,
    ) -> StackValue<T> {
        let simd = self.simd;
        let len = self.chunk.len();
        macro_rules! apply {
            (|$a:ident, $b:ident| $result:expr) => {
                match (left, right) {
                    (Scalar(a), Scalar(b)) => return Scalar(op.apply(a, b)),
                    (Elements(a), Elements(b)) => apply!(load(a), load(b), |$a, $b| $result),
                    (Elements(a), Scalar(b)) => apply!(load(a), splat(b), |$a, $b| $result),
                    (Scalar(a), Elements(b)) => apply!(splat(a), load(b), |$a, $b| $result),
                }
            };
            (load $x:ident, $offset:ident) => { SimdVector::<T, S>::load(simd, $x.add($offset)) };
            (splat $x:ident, $offset:ident) => { SimdVector::<T, S>::splat_f64(simd, $x) };
            ($get_a:ident($left:ident), $get_b:ident($right:ident), |$a:ident, $b:ident| $result:expr) => {
                for offset in (0..len).step_by(Self::LANES) {
                    // SAFETY: both operands and `out` are padded to a full vector.
                    unsafe {
                        let $a = apply!($get_a $left, offset);
                        let $b = apply!($get_b $right, offset);
                        $result.store(out.add(offset));
                    }
                }
            };
        }
        match op {
            Binary::Add => apply!(|a, b| a + b),
            Binary::Sub => apply!(|a, b| a - b),
            Binary::Mul => apply!(|a, b| a * b),
            Binary::Div => apply!(|a, b| a / b),
            Binary::Min => apply!(|a, b| a.min(b)),
            Binary::Max => apply!(|a, b| a.max(b)),
            Binary::Pow => match (left, right) {
                (Scalar(a), Scalar(b)) => return Scalar(op.apply(a, b)),
                _ => unreachable!("the verifier allows `Pow` on scalars only"),
            },
        }
        Elements(out)
    }

    /// The sum of `count` vectors that are `stride` elements apart.
    ///
    /// # Safety
    /// They must be readable.
    #[inline(always)]
    unsafe fn sum_vectors<V: Simd>(
        simd: V,
        first: *const T,
        count: usize,
        stride: usize,
    ) -> SimdVector<T, V> {
        // Independent sums hide the latency of an addition.
        let mut sums = [SimdVector::<T, V>::splat_f64(simd, 0.0); 4];
        // SAFETY: every index is below `count`.
        unsafe {
            for group in 0..count / 4 {
                for (index, sum) in (4 * group..).zip(&mut sums) {
                    *sum = *sum + SimdVector::load(simd, first.add(index * stride));
                }
            }
            for index in count / 4 * 4..count {
                sums[0] = sums[0] + SimdVector::load(simd, first.add(index * stride));
            }
        }
        (sums[0] + sums[1]) + (sums[2] + sums[3])
    }

    /// The sum of `len` elements.
    ///
    /// # Safety
    /// `elements` must be readable for `len` elements.
    #[inline(always)]
    unsafe fn sum(&self, elements: *const T, len: usize) -> f64 {
        let vector_count = len / Self::LANES;
        // SAFETY: every offset is below `len`.
        unsafe {
            let vector = Self::sum_vectors(self.simd, elements, vector_count, Self::LANES);
            (vector_count * Self::LANES..len)
                .fold(vector.sum(), |sum, offset| sum + *elements.add(offset))
                .as_f64()
        }
    }

    /// # Safety
    /// `result` must hold the chunk, which this task must own in `sink`. `partial` must fit the sums of `sink`.
    #[inline(always)]
    unsafe fn write_sink(&self, result: *const T, sink: &Sink, partial: *mut f64, buffers: ThreadBuffers) {
        let Chunk { rows, columns } = &self.chunk;
        let context = self.context;
        let width = columns.len();
        let len = self.chunk.len();
        let result_rows = rows.clone().zip((0..rows.len()).map(|index| result.wrapping_add(index * width)));
        // SAFETY: the result holds the chunk, which is inside the sink.
        unsafe {
            match sink {
                Sink::Store(target) => match self.get_flat_line(target) {
                    Some(line) if line.start.cast::<T>().cast_const() == result => {}
                    Some(line) => line.write(self.simd, result, len),
                    None => {
                        let lines = self.get_lines(target);
                        for (row, elements) in result_rows {
                            lines(row).write(self.simd, elements, width);
                        }
                    }
                },
                Sink::Encode(codes) => {
                    for (row, elements) in result_rows {
                        CodeRow::new(context, *codes, row, columns)
                            .encode(std::slice::from_raw_parts(elements, width));
                    }
                }
                Sink::ReduceSum(_) => *partial += self.sum(result, len),
                Sink::RowAndColumnSums { rows: row_sums, .. } => {
                    let sums = buffers.get_chunk::<T>();
                    let partial = partial.add(columns.start);
                    if width >= Self::LANES {
                        for offset in iter_covering_offsets(width, Self::LANES) {
                            Self::sum_vectors(self.simd, result.add(offset), rows.len(), width)
                                .store(sums.add(offset));
                        }
                    } else {
                        for offset in 0..width {
                            Self::sum_vectors(pulp::Scalar::new(), result.add(offset), rows.len(), width)
                                .store(sums.add(offset));
                        }
                    }
                    (0..width).for_each(|offset| *partial.add(offset) += (*sums.add(offset)).as_f64());
                    if let Some(row_sums) = row_sums {
                        let row_sums = context.get_vector::<f64>(row_sums);
                        for (row, elements) in result_rows {
                            let previous_sum = if columns.start == 0 { 0.0 } else { *row_sums.add(row) };
                            *row_sums.add(row) = previous_sum + self.sum(elements, width);
                        }
                    }
                }
                Sink::ApplyUpdate { decays, .. } => {
                    let destination = context.get_destination();
                    let tile = [rows.clone(), columns.clone()];
                    let buffer = buffers.get_chunk::<T>();
                    let update = Strided::row_major(result.cast_mut(), width);
                    let weight_decay = if *decays { context.hyperparameters.weight_decay } else { 0.0 };
                    let lr = context.hyperparameters.lr;
                    let writer = WeightWriter::new(&destination, lr, lr * weight_decay, &tile, buffer);
                    let body = WeightUpdate { update, writer };
                    *partial += ElementwisePass::new(body, [rows.len(), width]).finish(context.tasks.arch);
                    destination.close_tile(&tile, buffer);
                }
            }
        }
    }
}
