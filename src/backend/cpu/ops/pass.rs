//! Elementwise work on a tile, which a GEMM can interleave with its multiply-adds.
//!
//! The work is memory-bound and the GEMM is compute-bound, so the micro-kernel overlaps them: it processes
//! one vector every few iterations. With only 16 vector registers its accumulators would spill, so there
//! the GEMM only prefetches the tile, and the pass runs after it.

use pulp::{Arch, Simd};

use super::prefetch::TilePrefetch;
use crate::backend::cpu::tensor::panel::{DtypeConfig, Panel};
use crate::dtype::Dtype;
use crate::linalg::simd::{MAX_LANES, Real, SimdVector, vectorize};
use crate::linalg::thin_gemm::{DEFAULT_RANK, InterleavedOp, ThinGemm};

/// The specialized configurations, by index: all in the compute dtype; all in bf16; all in f16; master
/// weights with a bf16 gradient and copy; output to a delta.
const fn get_config<T: Real>(index: usize) -> DtypeConfig {
    let native = DtypeConfig { gradient: T::DTYPE, weights: T::DTYPE, low_precision: None, in_place: true };
    match index {
        0 => native,
        1 => DtypeConfig { gradient: Dtype::Bf16, weights: Dtype::Bf16, ..native },
        2 => DtypeConfig { gradient: Dtype::F16, weights: Dtype::F16, ..native },
        3 => DtypeConfig { gradient: Dtype::Bf16, low_precision: Some(Dtype::Bf16), ..native },
        _ => DtypeConfig { in_place: false, ..native },
    }
}

/// Returns `$result` for the first configuration that `$body` matches, with `$config` as its index.
macro_rules! dispatch_config {
    ($body:expr, |$config:ident| $result:expr) => { dispatch_config!($body, [0, 1, 2, 3, 4], |$config| $result) };
    ($body:expr, [$($index:literal),*], |$config:ident| $result:expr) => {$(
        // Unreachable cases are omitted, since each configuration costs a copy of the loop.
        if const { $index == 0 || size_of::<T>() == 4 && (B::WRITES_WEIGHTS || $index <= 2) }
            && $body.matches_config(get_config::<T>($index))
        {
            const $config: usize = $index;
            return $result;
        }
    )*};
}

/// Whether a pass runs inside the GEMM, and not after it.
pub fn can_interleave(arch: Arch) -> bool {
    fn get_register_count<S: Simd>(_: S) -> usize {
        S::REGISTER_COUNT
    }
    vectorize!(arch, |simd| get_register_count(simd)) >= 32
}

/// A loop body over the elements of a tile, one row at a time.
pub trait LoopBody<T: Real>: Copy {
    /// [`InterleavedOp::COMMON_ROW_STRIDE`] for the GEMMs that interleave it.
    const COMMON_ROW_STRIDE: usize = DEFAULT_RANK;
    /// If false, only [`DtypeConfig::gradient`] affects it.
    const WRITES_WEIGHTS: bool = true;
    /// The rows and the columns by which prefetches lead.
    const PREFETCH_DISTANCE: [usize; 2] = [2, 0];

    /// The caller's tensors that it reads, from the current row on: two at most, or one without
    /// [`Self::WRITES_WEIGHTS`].
    fn get_inputs(&self) -> [Option<Panel>; 2];

    #[inline(always)]
    fn prefetch(&self, column: usize) {
        let [rows, columns] = Self::PREFETCH_DISTANCE;
        // A loop over the two is not always unrolled.
        let [first, second] = self.get_inputs();
        first.inspect(|panel| panel.prefetch(rows, column + columns));
        second.inspect(|panel| panel.prefetch(rows, column + columns));
    }

    /// Processes one vector of the current row, and returns the values whose squares the pass sums.
    ///
    /// # Safety
    /// The vector at `column` must be in bounds for every operand, and no other task may access the outputs.
    unsafe fn process_vector<S: Simd>(&self, simd: S, column: usize) -> SimdVector<T, S>;

    fn next_row(&mut self) {}

    /// Whether its tensors match `config`.
    fn matches_config(&self, config: DtypeConfig) -> bool;

    /// The same body, with the matching `config` as constants. Its code then has no branches, and
    /// needs few enough registers to run inside the micro-kernel.
    fn specialize(&self, config: DtypeConfig) -> Self;
}

/// A body's progress through its tile, and the sum of the squares that it has returned.
pub struct ElementwisePass<T, B> {
    /// At the current row.
    body: B,
    first_row: B,
    row_count: usize,
    column_count: usize,
    /// The number of columns that full vectors cover on any instruction set.
    vectorized_len: usize,
    remaining_rows: usize,
    column: usize,
    squares: [T; MAX_LANES],
    /// The products' multiply-adds for each element of the tile.
    fma_per_element: u32,
    prefetch: Option<TilePrefetch<T, B>>,
}

/// A pass whose body matches configuration `CONFIG`.
struct SpecializedPass<'a, T, B, const CONFIG: usize>(&'a mut ElementwisePass<T, B>);

/// The mutable state of a pass during one GEMM tile. As a local value it can stay in registers.
struct PassCursor<T: Real, S: Simd, B> {
    body: B,
    vectorized_len: usize,
    remaining_rows: usize,
    column: usize,
    squares: SimdVector<T, S>,
}

impl<T: Real, B: LoopBody<T>, const CONFIG: usize> InterleavedOp for SpecializedPass<'_, T, B, CONFIG> {
    type Cursor<S: Simd> = PassCursor<T, S, B>;
    const COMMON_ROW_STRIDE: usize = B::COMMON_ROW_STRIDE;

    #[inline(always)]
    fn count_due_vectors(&self, multiply_adds: usize) -> usize {
        (multiply_adds as u32).div_ceil(self.0.fma_per_element) as usize
    }

    #[inline(always)]
    fn resume<S: Simd>(&self, simd: S) -> Option<PassCursor<T, S, B>> {
        let ElementwisePass { body, vectorized_len, remaining_rows, column, ref squares, .. } = *self.0;
        // SAFETY: `squares` holds the widest vector.
        let squares = unsafe { SimdVector::load(simd, squares.as_ptr()) };
        let body = body.specialize(const { get_config::<T>(CONFIG) });
        (remaining_rows > 0).then_some(PassCursor { body, vectorized_len, remaining_rows, column, squares })
    }

    #[inline(always)]
    unsafe fn process_vector<S: Simd>(cursor: &mut PassCursor<T, S, B>) -> bool {
        cursor.body.prefetch(cursor.column);
        // SAFETY: the vector is inside the tile.
        let x = unsafe { cursor.body.process_vector(cursor.squares.simd(), cursor.column) };
        cursor.squares = x.mul_add(x, cursor.squares);
        cursor.column += SimdVector::<T, S>::LEN;
        if cursor.column < cursor.vectorized_len {
            return true;
        }
        std::hint::cold_path();
        cursor.body.next_row();
        (cursor.remaining_rows, cursor.column) = (cursor.remaining_rows - 1, 0);
        cursor.remaining_rows > 0
    }

    #[inline(always)]
    fn pause<S: Simd>(&mut self, cursor: PassCursor<T, S, B>) {
        (self.0.body, self.0.remaining_rows, self.0.column) =
            (cursor.body, cursor.remaining_rows, cursor.column);
        // SAFETY: as in `resume`.
        unsafe { cursor.squares.store(self.0.squares.as_mut_ptr()) };
    }
}

impl<T: Real, B: LoopBody<T>> ElementwisePass<T, B> {
    pub fn new(body: B, [row_count, column_count]: [usize; 2]) -> Self {
        let vectorized_len = column_count - column_count % MAX_LANES;
        let remaining_rows = if vectorized_len > 0 { row_count } else { 0 };
        Self {
            body,
            first_row: body,
            row_count,
            column_count,
            vectorized_len,
            remaining_rows,
            column: 0,
            squares: [T::from_f64(0.0); MAX_LANES],
            fma_per_element: 1,
            prefetch: None,
        }
    }

    /// Spreads the pass evenly over GEMMs of `fma_per_element` multiply-adds for each element. A higher
    /// rate would exceed the memory bandwidth.
    pub fn with_fma_per_element(self, fma_per_element: usize) -> Self {
        let prefetch = TilePrefetch::new(&self.body, self.column_count, fma_per_element);
        Self { fma_per_element: fma_per_element as u32, prefetch: Some(prefetch), ..self }
    }

    /// Runs `product`, interleaved with a proportional part of `pass`.
    ///
    /// # Safety
    /// As for [`ThinGemm::run`]. The body's memory must be valid for the tile and disjoint from the product's.
    pub unsafe fn run_interleaved(
        pass: Option<&mut Self>,
        product: &ThinGemm<T>,
        arch: Arch,
        gemm_scratch: *mut T,
    ) {
        // SAFETY: the operands of the GEMM and of the pass are valid and disjoint.
        unsafe {
            if let Some(pass) = pass {
                if can_interleave(arch) {
                    dispatch_config!(pass.body, |CONFIG| product.run(
                        arch,
                        gemm_scratch,
                        SpecializedPass::<_, _, CONFIG>(pass)
                    ));
                } else if let Some(prefetch) = &mut pass.prefetch {
                    return product.run(arch, gemm_scratch, prefetch);
                }
            }
            product.run(arch, gemm_scratch, ())
        }
    }

    /// Processes the remaining elements, and returns the sum of squares.
    ///
    /// # Safety
    /// The body's memory must be valid for the tile.
    pub unsafe fn finish(&mut self, arch: Arch) -> f64 {
        // SAFETY: the body's memory is valid for the tile, and `config` is one that it matches.
        vectorize!(arch, |simd| unsafe {
            dispatch_config!(self.body, |CONFIG| self
                .process_remainder(simd, Some(const { get_config::<T>(CONFIG) })));
            self.process_remainder(simd, None)
        })
    }

    /// # Safety
    /// The body's memory must be valid for the tile, and the body must match `config`.
    #[inline(always)]
    unsafe fn process_remainder<S: Simd>(&self, simd: S, config: Option<DtypeConfig>) -> f64 {
        let (mut body, mut first_row) = match config {
            Some(config) => (self.body.specialize(config), self.first_row.specialize(config)),
            None => (self.body, self.first_row),
        };
        let lane_count = SimdVector::<T, S>::LEN;
        // With one sum, the latency of its multiply-add would limit a loop on narrow vectors.
        let sum_count = (MAX_LANES / lane_count).min(2);
        let mut column = self.column;
        let mut scalar_sum = T::from_f64(0.0);
        let mut squares = [SimdVector::<T, S>::splat_f64(simd, 0.0); 2];
        // SAFETY: every row and column visited is inside the tile.
        unsafe {
            for offset in (0..MAX_LANES).step_by(lane_count) {
                squares[0] = squares[0] + SimdVector::load(simd, self.squares.as_ptr().add(offset));
            }
            for _ in 0..self.remaining_rows {
                // A product on narrower vectors may have stopped between two of these.
                while !column.is_multiple_of(sum_count * lane_count) {
                    scalar_sum += body.process_vector(pulp::Scalar::new(), column).sum().powi(2);
                    column += 1;
                }
                while column < self.vectorized_len {
                    body.prefetch(column);
                    for sum in &mut squares[..sum_count] {
                        let x = body.process_vector(simd, column);
                        (*sum, column) = (x.mul_add(x, *sum), column + lane_count);
                    }
                }
                body.next_row();
                column = 0;
            }
            for _ in (0..self.row_count).take_while(|_| self.vectorized_len < self.column_count) {
                for column in self.vectorized_len..self.column_count {
                    scalar_sum += first_row.process_vector(pulp::Scalar::new(), column).sum().powi(2);
                }
                first_row.next_row();
            }
        }
        ((squares[0] + squares[1]).sum() + scalar_sum).as_f64()
    }
}
