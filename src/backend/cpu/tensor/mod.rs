//! Tile access to gradients and weights with any strides.
//!
//! A tile with contiguous, evenly spaced rows is accessed in place. Any other is copied through a buffer.

pub mod panel;

use std::ops::Range;

use pulp::Arch;

use crate::backend::cpu::task::CHUNK_LEN;
use crate::dtype::Dtype;
use crate::linalg::rounding::StochasticRounding;
use crate::linalg::simd::{Real, SimdVector, vectorize};
use crate::memory::Address;
use crate::tensor::{Axes, Layout};
use panel::{Panel, StridedLine, WeightPanels};

/// Rows, and at most [`CHUNK_LEN`] columns.
pub type TileRange = [Range<usize>; 2];

pub fn get_tile_shape([rows, columns]: &TileRange) -> [usize; 2] {
    [rows.len(), columns.len()]
}

/// One matrix of a borrowed tensor.
#[derive(Clone, Copy)]
pub struct TensorMatrix<'a> {
    pub start: Address,
    pub dtype: Dtype,
    pub rows: &'a Axes,
    pub columns: &'a Axes,
    pub arch: Arch,
}

impl<'a> TensorMatrix<'a> {
    /// Matrix `index` of the tensor at `start`, or `None` if that is null.
    pub fn new(start: Address, dtype: Dtype, layout: &'a Layout, index: usize, arch: Arch) -> Option<Self> {
        let first = start.offset(layout.stack.offset(index) * dtype.size() as isize);
        (!start.is_null()).then_some(Self {
            start: first,
            dtype,
            rows: &layout.rows,
            columns: &layout.columns,
            arch,
        })
    }

    /// Whether its transpose has the smaller column stride.
    pub fn is_column_major(&self) -> bool {
        self.rows.is_finer_than(self.columns)
    }

    pub fn transposed_if(self, transpose: bool) -> Self {
        if transpose { Self { rows: self.columns, columns: self.rows, ..self } } else { self }
    }

    #[inline(always)]
    fn get_address(&self, offset: isize) -> Address {
        self.start.offset(offset * self.dtype.size() as isize)
    }

    #[inline(always)]
    fn get_in_place(&self, [rows, columns]: &TileRange) -> Option<Panel> {
        let row_stride = self.rows.stride().filter(|_| self.columns.is_dense())?;
        Some(Panel {
            start: self.get_address(rows.start as isize * row_stride + columns.start as isize),
            dtype: self.dtype,
            row_stride,
        })
    }

    /// # Safety
    /// The tile must be inside the matrix, and fit in `buffer`.
    #[inline(always)]
    pub unsafe fn read<T: Real>(&self, tile: &TileRange, buffer: *mut T) -> Panel {
        // SAFETY: `tile` is in bounds and fits in `buffer`.
        self.get_in_place(tile).unwrap_or_else(|| unsafe { self.gather(tile, buffer) })
    }

    /// Copies a tile to `buffer`, row after row.
    ///
    /// # Safety
    /// As for [`Self::read`].
    #[inline(never)]
    pub unsafe fn gather<T: Real>(&self, [rows, columns]: &TileRange, buffer: *mut T) -> Panel {
        vectorize!(self.arch, |simd| for (index, row) in rows.clone().enumerate() {
            let first = self.rows.offset(row);
            let out = buffer.wrapping_add(index * columns.len());
            for run in self.columns.runs(columns.start, columns.len()) {
                let line = StridedLine {
                    start: self.get_address(first + run.offset),
                    dtype: self.dtype,
                    stride: run.stride,
                };
                // SAFETY: the run is part of the tile.
                unsafe { line.read(simd, out.add(run.indices.start), run.indices.len()) }
            }
        });
        Panel::from_ptr(buffer, columns.len())
    }

    /// The reverse of [`Self::gather`].
    ///
    /// # Safety
    /// As for [`Self::read`], and no other task may access the tile.
    #[inline(never)]
    pub unsafe fn scatter<T: Real>(
        &self,
        [rows, columns]: &TileRange,
        buffer: *const T,
        rounding: Option<&StochasticRounding>,
    ) {
        vectorize!(self.arch, |simd| for (index, row) in rows.clone().enumerate() {
            let first = self.rows.offset(row);
            let values = buffer.wrapping_add(index * columns.len());
            for run in self.columns.runs(columns.start, columns.len()) {
                let line = StridedLine {
                    start: self.get_address(first + run.offset),
                    dtype: self.dtype,
                    stride: run.stride,
                };
                // SAFETY: the run is part of the tile.
                unsafe {
                    match rounding.filter(|_| self.dtype != T::DTYPE) {
                        None => line.write(simd, values.add(run.indices.start), run.indices.len()),
                        Some(rounding) => {
                            // The run as a column, which the noise then follows.
                            let panel = line.as_column();
                            let rounding = rounding.offset_by(index, run.indices.start).transposed();
                            for (step, offset) in run.indices.enumerate() {
                                panel.store(
                                    step,
                                    0,
                                    SimdVector::load(pulp::Scalar::new(), values.add(offset)),
                                    Some(&rounding),
                                );
                            }
                        }
                    }
                }
            }
        })
    }
}

/// The output of a step: the weights and their low-precision copy, or a delta.
#[derive(Clone, Copy)]
pub struct UpdateTarget<'a> {
    /// The weights to read. `None` reads as zeros.
    pub weights: Option<TensorMatrix<'a>>,
    /// The weights again, or the buffer for the delta.
    pub target: TensorMatrix<'a>,
    pub is_delta: bool,
    pub low_precision: Option<TensorMatrix<'a>>,
    /// Set for 16-bit weights that are updated in place.
    pub rounding: Option<StochasticRounding>,
}

impl UpdateTarget<'_> {
    pub fn transposed_if(self, transpose: bool) -> Self {
        Self {
            weights: self.weights.map(|matrix| matrix.transposed_if(transpose)),
            target: self.target.transposed_if(transpose),
            low_precision: self.low_precision.map(|matrix| matrix.transposed_if(transpose)),
            rounding: self.rounding.map(|rounding| if transpose { rounding.transposed() } else { rounding }),
            ..self
        }
    }

    fn get_rounding(&self, [rows, columns]: &TileRange) -> Option<StochasticRounding> {
        self.rounding.map(|rounding| rounding.offset_by(rows.start, columns.start))
    }

    /// Whether a tile is written without a buffer.
    #[inline(always)]
    fn is_in_place(&self, tile: &TileRange) -> bool {
        self.target.get_in_place(tile).is_some()
            && self.low_precision.is_none_or(|copy| copy.get_in_place(tile).is_some())
    }

    /// A tile to read and overwrite, and then [`Self::close_tile`].
    ///
    /// # Safety
    /// The tile must be inside the matrix and fit in `buffer`, and no other task may access it.
    #[inline]
    pub unsafe fn open_tile<T: Real>(&self, tile: &TileRange, buffer: *mut T) -> WeightPanels {
        static ZEROS: [f64; CHUNK_LEN] = [0.0; CHUNK_LEN];
        // SAFETY: `tile` is in bounds and fits in `buffer`.
        let source = self.weights.map_or(Panel::from_ptr(ZEROS.as_ptr().cast::<T>(), 0), |weights| unsafe {
            weights.read(tile, buffer)
        });
        match self.target.get_in_place(tile).filter(|_| self.is_in_place(tile)) {
            Some(target) => WeightPanels {
                source,
                target,
                rounding: self.get_rounding(tile),
                low_precision: self.low_precision.and_then(|low_precision| low_precision.get_in_place(tile)),
            },
            None => WeightPanels {
                source,
                target: Panel::from_ptr(buffer, tile[1].len()),
                rounding: None,
                low_precision: None,
            },
        }
    }

    /// # Safety
    /// The arguments must be those of the matching [`Self::open_tile`].
    #[inline]
    pub unsafe fn close_tile<T: Real>(&self, tile: &TileRange, buffer: *const T) {
        if !self.is_in_place(tile) {
            // SAFETY: this task owns `tile`, whose values are in `buffer`.
            unsafe {
                self.target.scatter(tile, buffer, self.get_rounding(tile).as_ref());
                self.low_precision.inspect(|low_precision| low_precision.scatter(tile, buffer, None));
            }
        }
    }
}
