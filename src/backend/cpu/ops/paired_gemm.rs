//! Products with a tile of X whose thin factor would fill only half a vector.
//!
//! The micro-kernel then broadcasts two adjacent elements of X at once, so lane 2k + p meets column k
//! of the factor and element p of the pair. That halves the arithmetic, for some reordering of the thin side.

use pulp::Arch;

use crate::backend::cpu::tensor::TileRange;
use crate::linalg::simd::{MAX_LANES, Real, narrow_arch};
use crate::linalg::strided::Strided;
use crate::linalg::thin_gemm::ThinGemm;
use crate::parallel::partition::swap_if;

/// A product of X, or of Xᵀ, with a thin factor.
#[derive(Clone, Copy)]
pub struct ThinProduct<T> {
    pub factor: Strided<T>,
    pub product: Strided<T>,
    pub width: usize,
}

/// One side's operands in paired order. Each has rows of [`MAX_LANES`].
pub struct PairedGemm<T> {
    operands: ThinProduct<T>,
    factor: Strided<T>,
    product: Strided<T>,
}

/// Rows of [`MAX_LANES`] that [`PairedGemm`] needs for tiles of this size.
pub const fn count_buffer_rows([rows, columns]: [usize; 2]) -> usize {
    rows + columns / 2
}

impl<T: Real> PairedGemm<T> {
    /// `None` where pairing is slower. `buffer` has [`count_buffer_rows`] for `tile`, and `axis` is 0 for X·factor
    /// and 1 for Xᵀ·factor.
    pub fn new(
        operands: ThinProduct<T>,
        axis: usize,
        arch: Arch,
        block: [usize; 2],
        tile: [usize; 2],
        buffer: *mut T,
    ) -> Option<Self> {
        let fits_half_vector = size_of::<T>() == 4 && narrow_arch(arch, operands.width * 4).is_some();
        let row_buffer = Strided::row_major(buffer, MAX_LANES);
        let column_buffer = row_buffer.skip_rows(tile[0]);
        let [product, factor] = swap_if(axis == 1, [row_buffer, column_buffer]);
        (fits_half_vector && block[0].min(block[1]) >= 96).then_some(Self { operands, factor, product })
    }

    /// The product of `left`, whose elements are pairs, with the paired factor.
    fn create_gemm(&self, left: Strided<T>, [rows, depth]: [usize; 2], add: bool) -> ThinGemm<T> {
        ThinGemm {
            is_paired: true,
            ..ThinGemm::new([rows, MAX_LANES, depth], [left, self.factor, self.product], add)
        }
    }

    /// product ← X·factor, or with `add` product + X·factor. `is_first` marks the first of a column of tiles, which
    /// all share the factor's rows. `run` runs a product.
    ///
    /// # Safety
    /// The tile must be inside the operands, and `x` must have a zero after each row of odd length.
    pub unsafe fn project_onto_rows(
        &self,
        x: Strided<T>,
        [rows, columns]: &TileRange,
        is_first: bool,
        add: bool,
        run: impl FnOnce(&ThinGemm<T>),
    ) {
        let ThinProduct { factor, product, width } = self.operands;
        let pair_count = columns.len().div_ceil(2);
        // SAFETY: `tile` is inside the operands, and the buffer has `count_buffer_rows` rows.
        unsafe {
            if is_first {
                self.factor.start.write_bytes(0, pair_count * MAX_LANES);
                for (index, column) in columns.clone().enumerate() {
                    (0..width).for_each(|k| {
                        *self.factor.ptr_at(index / 2, 2 * k + index % 2) = *factor.ptr_at(column, k)
                    });
                }
            }
            let left = Strided { column_stride: 2, ..x };
            run(&self.create_gemm(left, [rows.len(), pair_count], false));
            for (index, row) in rows.clone().enumerate() {
                let sums = self.product.ptr_at(index, 0);
                let out = product.ptr_at(row, 0);
                for k in 0..width {
                    *out.add(k) = *sums.add(2 * k)
                        + *sums.add(2 * k + 1)
                        + if add { *out.add(k) } else { T::from_f64(0.0) };
                }
            }
        }
    }

    /// product ← Xᵀ·factor, accumulated over a column of tiles and written if `is_last`.
    ///
    /// # Safety
    /// As for [`Self::project_onto_rows`].
    pub unsafe fn project_onto_columns(
        &self,
        x: Strided<T>,
        [rows, columns]: &TileRange,
        is_first: bool,
        is_last: bool,
        run: impl FnOnce(&ThinGemm<T>),
    ) {
        let ThinProduct { factor, product, width } = self.operands;
        let pair_count = columns.len().div_ceil(2);
        // SAFETY: `tile` is inside the operands, and the buffer has `count_buffer_rows` rows.
        unsafe {
            self.factor.start.write_bytes(0, rows.len() * MAX_LANES);
            for (index, row) in rows.clone().enumerate() {
                (0..width).for_each(|k| {
                    *self.factor.ptr_at(index, 0).cast::<[T; 2]>().add(k) = [*factor.ptr_at(row, k); 2]
                });
            }
            let left = Strided { row_stride: 2, ..x.t() };
            run(&self.create_gemm(left, [pair_count, rows.len()], !is_first));
            if is_last {
                for (index, column) in columns.clone().enumerate() {
                    (0..width).for_each(|k| {
                        *product.ptr_at(column, k) = *self.product.ptr_at(index / 2, 2 * k + index % 2)
                    });
                }
            }
        }
    }
}
