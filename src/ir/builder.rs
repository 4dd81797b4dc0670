//! The calls in which rules are written.

use super::expr::broadcast;
use super::sharding::Collectives;
use super::verify::verify;
use super::{
    Array, Batch, Codes, Condition, Dim, DimKind, Expr, ExprOp, Input, MatMul, MatrixShape, Op, Program,
    Project, Projection, RefreshSchedule, ScaledGradient, Side, Sink, Storage, Update, View, reductions,
};
use crate::dtype::Dtype;

/// Records a rule's operations. [`Self::finish`] verifies them, so a backend can trust their shapes.
///
/// It also tracks sums along a shard's sides, and inserts an [`Op::AllReduce`] before the first use of one.
/// A rule therefore reads the same for an unsharded matrix and for a shard.
pub struct Builder {
    program: Program,
    condition: Condition,
    pub(super) collectives: Collectives,
    random_stream_count: u32,
    /// The matrix's rows.
    pub rows: Dim,
    /// The matrix's columns.
    pub columns: Dim,
    pub compute_dtype: Dtype,
}

impl Builder {
    pub fn new(matrix_shape: MatrixShape) -> Self {
        let program = Program {
            matrix_shape,
            arrays: Vec::new(),
            state: Vec::new(),
            ops: Vec::new(),
            refresh_schedule: RefreshSchedule::Periodic,
            refresh_trigger: None,
            needs_row_and_column_sums: false,
            ranks: [0, 0],
            reports_captured_fraction: false,
            allows_tf32: false,
        };
        let column_kind = matrix_shape.sharding.splits[Side::Columns]
            .map_or(DimKind::Fixed, |_| DimKind::Local(Side::Columns));
        Self {
            program,
            condition: Condition::Always,
            collectives: Collectives::default(),
            random_stream_count: 0,
            rows: Dim { len: matrix_shape.rows, kind: DimKind::Local(Side::Rows) },
            columns: Dim { len: matrix_shape.columns, kind: column_kind },
            compute_dtype: matrix_shape.compute_dtype,
        }
    }

    /// # Panics
    /// If the program is not valid, which is a defect of the rule.
    pub fn finish(self) -> Program {
        if let Err(message) = verify(&self.program) {
            panic!("{message}");
        }
        self.program
    }

    pub fn declare_bases(&mut self, ranks: [usize; 2], schedule: RefreshSchedule) {
        self.program.ranks = ranks;
        self.program.refresh_schedule = schedule;
    }

    /// See [`Program::refresh_trigger`].
    pub fn set_refresh_trigger(&mut self, scalar: View) {
        self.program.refresh_trigger = Some(scalar);
    }

    /// See [`Program::allows_tf32`].
    pub fn allow_tf32(&mut self) {
        self.program.allows_tf32 = true;
    }

    /// Sets [`Array::allows_f16`] for the f32 matrices that `body` creates. Their elements, and those of whatever
    /// multiplies them, must be below 65,504, and an absolute error of 3e-8 in them must be harmless.
    pub fn allow_f16<T>(&mut self, body: impl FnOnce(&mut Self) -> T) -> T {
        let first_array = self.program.arrays.len();
        let result = body(self);
        for array in &mut self.program.arrays[first_array..] {
            array.allows_f16 =
                (array.storage, array.dtype) == (Storage::Scratch, Dtype::F32) && array.columns != Dim::ONE;
        }
        result
    }

    pub fn get_matrix_shape(&self) -> &MatrixShape {
        &self.program.matrix_shape
    }

    /// The rows and the columns of the unsharded matrix.
    pub fn get_global_shape(&self) -> [usize; 2] {
        [self.rows, self.columns].map(|dim| self.get_global_len(dim))
    }

    /// The number of elements in the unsharded matrix.
    pub fn get_element_count(&self) -> f64 {
        self.get_global_shape().iter().product::<usize>() as f64
    }

    pub fn select_by_dtype(&self, for_f32: f64, for_f64: f64) -> f64 {
        if self.compute_dtype == Dtype::F32 { for_f32 } else { for_f64 }
    }

    /// Records `body` to run only on the steps that meet `condition`. Its scratch ends with it.
    pub fn run_if(&mut self, condition: Condition, body: impl FnOnce(&mut Self)) {
        assert_eq!(self.condition, Condition::Always, "condition {condition:?} is nested in another");
        self.reduce_partial_sums();
        self.condition = condition;
        body(self);
        self.condition = Condition::Always;
        self.collectives = Collectives::default();
    }

    pub fn push(&mut self, op: Op) {
        self.prepare_collectives(&op);
        self.program.ops.push((self.condition, op));
    }

    pub(super) fn get_full_view(&self, array: usize) -> View {
        self.program.get_full_view(array)
    }

    fn add_array(&mut self, storage: Storage, rows: Dim, columns: Dim, dtype: Dtype) -> View {
        self.program.arrays.push(Array { storage, rows, columns, dtype, allows_f16: false });
        self.get_full_view(self.program.arrays.len() - 1)
    }

    fn add_reduction(&mut self, index: usize, len: Dim) -> View {
        self.add_array(Storage::Reductions(index), len, Dim::ONE, Dtype::F64)
    }

    /// Declares an array that persists from step to step. It starts as zeros.
    pub fn add_state(&mut self, name: impl Into<String>, rows: Dim, columns: Dim, dtype: Dtype) -> View {
        let view = self.add_array(Storage::State(self.program.state.len()), rows, columns, dtype);
        self.program.state.push((name.into(), view.array));
        view
    }

    pub fn add_scalar_state(&mut self, name: impl Into<String>) -> View {
        self.add_state(name, Dim::ONE, Dim::ONE, self.compute_dtype)
    }

    /// State with an element for each weight.
    pub fn add_full_state(&mut self, name: &str) -> View {
        self.add_state(name, self.rows, self.columns, self.compute_dtype)
    }

    pub fn add_scratch(&mut self, rows: Dim, columns: Dim, dtype: Dtype) -> View {
        self.add_array(Storage::Scratch, rows, columns, dtype)
    }

    /// The gradient's sum of squares, from the norm pass, before [`Input::Multiplier`].
    pub fn load_squared_norm(&mut self) -> View {
        let local = self.add_reduction(reductions::GRADIENT_SQUARED_NORM, Dim::ONE);
        let squared_norm = self.eval_f64(local);
        self.track_sum(&[self.rows, self.columns], squared_norm)
    }

    /// The same for each local row and for each local column.
    pub fn load_local_sums(&mut self) -> [View; 2] {
        self.program.needs_row_and_column_sums = true;
        let rows = self.add_reduction(reductions::ROW_AND_COLUMN_SUMS, self.rows);
        let columns = self.add_reduction(reductions::ROW_AND_COLUMN_SUMS + self.rows.len, self.columns);
        [self.track_sum(&[self.columns], rows), self.track_sum(&[self.rows], columns)]
    }

    /// Those of [`Self::get_state_dim`].
    pub fn load_row_and_column_sums(&mut self) -> [View; 2] {
        let sums = self.load_local_sums();
        Side::BOTH.map(|side| self.take_state_range(sums[side], side))
    }

    /// The gradient after the multiplier and clipping.
    pub fn load_gradient(&self) -> Expr {
        self.load_raw_gradient() * Input::Multiplier
    }

    pub fn load_raw_gradient(&self) -> Expr {
        Expr::leaf(ExprOp::Gradient, self.rows, self.columns)
    }

    pub fn decode(&self, codes: Codes) -> Expr {
        Expr::leaf(ExprOp::Decode(codes), self.rows, self.columns)
    }

    pub fn encode(&mut self, codes: Codes, expr: Expr) {
        self.push(Op::Elementwise(expr, Sink::Encode(codes)));
    }

    /// The weights before this step.
    pub fn load_weights(&self) -> Expr {
        Expr::leaf(ExprOp::Weights, self.rows, self.columns)
    }

    /// A Gaussian matrix: the same at every step, or a `fresh` one each time.
    pub fn draw_gaussian(&mut self, rows: Dim, columns: Dim, fresh: bool) -> Expr {
        assert!(!columns.is_sharded(), "the columns of a Gaussian matrix are sharded");
        self.random_stream_count += 1;
        Expr::leaf(ExprOp::Gaussian { stream: self.random_stream_count, fresh }, rows, columns)
    }

    pub fn report_captured_fraction(&mut self, fraction: Expr) {
        self.program.reports_captured_fraction = true;
        let target = self.add_reduction(reductions::CAPTURED_FRACTION, Dim::ONE);
        self.assign(target, fraction);
    }

    /// target ← expr. The expression may read the target, but only element for element.
    pub fn assign(&mut self, target: View, expr: impl Into<Expr>) -> View {
        let mut expr = expr.into();
        expr.rows = broadcast(expr.rows, target.rows);
        expr.columns = broadcast(expr.columns, target.columns);
        expr.is_f64 |= target.dtype == Dtype::F64;
        self.push(Op::Elementwise(expr, Sink::Store(target)));
        target
    }

    pub fn eval_as(&mut self, dtype: Dtype, expr: impl Into<Expr>) -> View {
        let expr = expr.into();
        let target = self.add_scratch(expr.rows, expr.columns, dtype);
        self.assign(target, expr)
    }

    /// The expression's result, in the compute dtype.
    pub fn eval(&mut self, expr: impl Into<Expr>) -> View {
        self.eval_as(self.compute_dtype, expr)
    }

    pub fn eval_f64(&mut self, expr: impl Into<Expr>) -> View {
        self.eval_as(Dtype::F64, expr)
    }

    /// mean ← mean + weight·(sample − mean).
    pub fn lerp_assign(&mut self, mean: View, sample: impl Into<Expr>, weight: impl Into<Expr>) -> View {
        self.assign(mean, (sample.into() - mean) * weight + mean)
    }

    pub fn reduce_sum(&mut self, expr: impl Into<Expr>) -> View {
        let expr = expr.into();
        let dims = [expr.rows, expr.columns];
        let sum = self.add_scratch(Dim::ONE, Dim::ONE, Dtype::F64);
        self.push(Op::Elementwise(expr, Sink::ReduceSum(sum)));
        self.track_sum(&dims, sum)
    }

    fn push_sums(&mut self, expr: Expr, row_sums: Option<View>) -> View {
        let rows = expr.rows;
        let columns = self.add_scratch(expr.columns, Dim::ONE, Dtype::F64);
        self.push(Op::Elementwise(expr, Sink::RowAndColumnSums { rows: row_sums, columns }));
        self.track_sum(&[rows], columns)
    }

    /// The sum of each column.
    pub fn sum_columns(&mut self, expr: Expr) -> View {
        self.push_sums(expr, None)
    }

    /// The sum of each row, and of each column.
    pub fn sum_rows_and_columns(&mut self, expr: Expr) -> [View; 2] {
        let rows = self.add_scratch(expr.rows, Dim::ONE, Dtype::F64);
        let summed_dim = expr.columns;
        let columns = self.push_sums(expr, Some(rows));
        [self.track_sum(&[summed_dim], rows), columns]
    }

    /// W ← (1 − lr·decay) W − lr·update.
    pub fn apply_update(&mut self, update: Expr) {
        self.write_weights(update, true);
    }

    /// W ← W − lr·update.
    pub fn apply_update_without_decay(&mut self, update: Expr) {
        self.write_weights(update, false);
    }

    /// Leaves the weights unchanged, on a step that must still write their low-precision copy or their delta.
    pub fn apply_zero_update(&mut self) {
        self.write_weights(Expr::leaf(ExprOp::Constant(0.0), self.rows, self.columns), false);
    }

    fn write_weights(&mut self, update: Expr, decays: bool) {
        let squared_norm = self.add_reduction(reductions::UPDATE_SQUARED_NORM, Dim::ONE);
        self.push(Op::Elementwise(update, Sink::ApplyUpdate { squared_norm, decays }));
    }

    fn push_matmul(&mut self, op: MatMul) -> View {
        self.push(Op::MatMul(op));
        self.track_sum(&[op.left.columns], op.product)
    }

    /// left·right, into new scratch.
    fn make_matmul(&mut self, left: View, right: View) -> MatMul {
        MatMul::new(self.add_scratch(left.rows, right.columns, left.dtype), left, right)
    }

    pub fn matmul(&mut self, left: View, right: View) -> View {
        let op = self.make_matmul(left, right);
        self.push_matmul(op)
    }

    /// A product that is known to be symmetric.
    pub fn matmul_symmetric(&mut self, left: View, right: View) -> View {
        let op = self.make_matmul(left, right);
        self.push_matmul(MatMul { is_symmetric: true, ..op })
    }

    /// aᵀa.
    pub fn compute_gram(&mut self, a: View) -> View {
        self.matmul_symmetric(a.t(), a)
    }

    /// base − left·right.
    pub fn compute_residual(&mut self, base: View, left: View, right: View) -> View {
        let op = self.make_matmul(left, right);
        self.push_matmul(MatMul { base: Some(base), sign: -1.0, ..op })
    }

    /// product ← left·right.
    pub fn assign_product(&mut self, product: View, left: View, right: View) -> View {
        self.push_matmul(MatMul::new(product, left, right))
    }

    /// product ← product + left·right.
    pub fn add_product(&mut self, product: View, left: View, right: View) -> View {
        self.push_matmul(MatMul { base: Some(product), ..MatMul::new(product, left, right) })
    }

    /// product ← product − left·right.
    pub fn subtract_product(&mut self, product: View, left: View, right: View) -> View {
        self.push_matmul(MatMul { base: Some(product), sign: -1.0, ..MatMul::new(product, left, right) })
    }

    /// `count` symmetric products, one below the other. `strides` lead from each pair of factors to the next.
    fn stack_products(&mut self, left: View, right: View, count: usize, strides: [usize; 2]) -> View {
        if count == 1 {
            return self.matmul_symmetric(left, right);
        }
        let order = right.columns.len;
        let stack = self.add_scratch(Dim::fixed(count * order), right.columns, left.dtype);
        let batch = Batch { count, strides: [order * order, strides[0], strides[1]] };
        self.push_matmul(MatMul {
            is_symmetric: true,
            batch,
            ..MatMul::new(stack.take_rows(0..order), left, right)
        });
        stack
    }

    /// The products, known to be symmetric, of the corresponding square blocks of two stacks.
    pub fn matmul_stacks(&mut self, left: View, right: View) -> View {
        let order = left.columns.len;
        let [first_left, first_right] = [left, right].map(|stack| View { rows: stack.columns, ..stack });
        self.stack_products(first_left, first_right, left.rows.len / order, [order * order; 2])
    }

    /// The stack of the Gram matrices of each `width` columns of a row-major matrix.
    pub fn compute_block_grams(&mut self, matrix: View, width: usize) -> View {
        let first = matrix.take_columns(0..width);
        self.stack_products(first.t(), first, matrix.columns.len / width, [width; 2])
    }

    /// Multiplies each block of columns of a row-major matrix by the corresponding square block of `stack`.
    pub fn assign_block_products(&mut self, product: View, matrix: View, stack: View) {
        let width = stack.columns.len;
        let [first_product, first_left] = [product, matrix].map(|view| view.take_columns(0..width));
        let batch = Batch { count: stack.rows.len / width, strides: [width, width, width * width] };
        self.push_matmul(MatMul {
            batch,
            ..MatMul::new(first_product, first_left, stack.take_rows(0..width))
        });
    }

    /// X·right, Xᵀ·left and ‖X‖², in one pass over the gradient. The arguments and the products run along
    /// [`Self::get_state_dim`].
    pub fn project(&mut self, x: ScaledGradient, left: Option<View>, right: Option<View>) -> Project {
        let x = self.gather_scales(x);
        let [onto_rows, onto_columns] = [(right, self.rows), (left, self.columns)].map(|(factor, dim)| {
            let factor = self.gather_state_range(factor?);
            Some(Projection { factor, product: self.add_scratch(dim, factor.columns, self.compute_dtype) })
        });
        let squared_norm = self.add_scratch(Dim::ONE, Dim::ONE, Dtype::F64);
        let op = Op::Project(Project { x, onto_rows, onto_columns, squared_norm });
        if self.rows.len * self.columns.len > 0 {
            self.push(op);
        } else {
            // An empty shard takes part in the same all-reduces, and adds zeros.
            self.prepare_collectives(&op);
            for output in op.get_outputs() {
                self.assign(output, 0.0);
            }
        }
        for Projection { factor, product } in onto_rows.into_iter().chain(onto_columns) {
            self.track_sum(&[factor.rows], product);
        }
        self.track_sum(&[self.rows, self.columns], squared_norm);
        let [onto_rows, onto_columns] = Side::BOTH.map(|side| {
            let projection = [onto_rows, onto_columns][side]?;
            Some(Projection { product: self.take_state_range(projection.product, side), ..projection })
        });
        Project { x, onto_rows, onto_columns, squared_norm }
    }

    fn gather_scales(&mut self, x: ScaledGradient) -> ScaledGradient {
        ScaledGradient { rows: self.gather_state_range(x.rows), columns: self.gather_state_range(x.columns) }
    }

    /// Applies an update whose vectors and factors run along [`Self::get_state_dim`].
    pub fn apply_factored_update(&mut self, mut update: Update) {
        if let Some(term) = &mut update.gradient {
            term.x = self.gather_scales(term.x);
        }
        for (left, right) in update.terms.iter_mut().chain(&mut update.gains) {
            *left = self.gather_state_range(*left);
            *right = self.gather_state_range(*right);
        }
        self.push(Op::Update(update));
    }

    /// X·right and Xᵀ·left, then ‖X‖².
    pub fn project_both(&mut self, x: ScaledGradient, [left, right]: [View; 2]) -> ([View; 2], View) {
        let op = self.project(x, Some(left), Some(right));
        let products = [op.onto_rows, op.onto_columns].map(|side| side.expect("both have a factor").product);
        (products, op.squared_norm)
    }

    /// Eigenvalues, largest first, and eigenvectors as columns, computed in `dtype`.
    pub fn compute_eigenpairs(&mut self, matrix: View, dtype: Dtype) -> (View, View) {
        let values = self.add_scratch(matrix.rows, Dim::ONE, dtype);
        let vectors = self.add_scratch(matrix.rows, matrix.columns, dtype);
        self.push(Op::Eigen { matrix, values, vectors });
        (values, vectors)
    }

    /// The columns of `source` in the order of descending `keys`.
    pub fn sort_columns(&mut self, source: View, keys: View) -> View {
        let sorted = self.add_scratch(source.rows, source.columns, source.dtype);
        self.push(Op::SortColumns { source, keys, sorted });
        sorted
    }
}
