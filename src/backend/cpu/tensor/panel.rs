//! Dense rows of any float type, read and written a vector at a time. Conversion happens in registers.

use pulp::Simd;

use crate::dtype::Dtype;
use crate::linalg::convert::{
    decode_f16, encode_f16, from_bf16, round_f16_stochastic, to_bf16, to_bf16_stochastic,
};
use crate::linalg::rounding::StochasticRounding;
use crate::linalg::simd::{Real, SimdVector, prefetch};
use crate::memory::Address;

#[derive(Clone, Copy)]
pub struct Panel {
    pub start: Address,
    pub dtype: Dtype,
    /// Elements from one row to the next.
    pub row_stride: isize,
}

impl Panel {
    pub fn from_ptr<T: Real>(start: *const T, row_stride: usize) -> Self {
        Self { start: Address::from_ptr(start), dtype: T::DTYPE, row_stride: row_stride as isize }
    }

    #[inline(always)]
    fn ptr_at<E>(&self, row: usize, column: usize) -> *mut E {
        self.start.cast::<E>().wrapping_offset(row as isize * self.row_stride + column as isize)
    }

    /// The part from this row on.
    #[inline(always)]
    pub fn skip_rows(self, row: usize) -> Self {
        Self { start: self.start.offset(row as isize * self.row_stride * self.dtype.size() as isize), ..self }
    }

    /// Prefetches an element, which may be out of bounds.
    #[inline(always)]
    pub fn prefetch(&self, row: usize, column: usize) {
        prefetch::<true, u8>(self.skip_rows(row).start.add(column * self.dtype.size()).cast());
    }

    /// # Safety
    /// One vector of elements from `(row, column)` on must be in bounds.
    #[inline(always)]
    pub unsafe fn load<T: Real, S: Simd>(&self, simd: S, row: usize, column: usize) -> SimdVector<T, S> {
        macro_rules! decode {
            ($element:ty, $convert:expr) => {{
                let elements = self.ptr_at::<$element>(row, column);
                let mut vector = SimdVector::<T, S>::splat_f64(simd, 0.0);
                for (lane, out) in vector.as_mut_slice().iter_mut().enumerate() {
                    *out = $convert(*elements.add(lane));
                }
                vector
            }};
        }
        // SAFETY: one vector of `self.dtype` elements is in bounds.
        unsafe {
            match self.dtype {
                dtype if dtype == T::DTYPE => SimdVector::load(simd, self.ptr_at(row, column)),
                Dtype::Bf16 => decode!(u16, |bits| T::from_f32(from_bf16(bits))),
                Dtype::F16 => decode_f16(simd, self.ptr_at(row, column)),
                _ if T::DTYPE == Dtype::F64 => decode!(f32, T::from_f32),
                _ => decode!(f64, T::from_f64),
            }
        }
    }

    /// A 16-bit type is rounded stochastically if there is a `rounding`, and to the nearest if not.
    ///
    /// # Safety
    /// As for [`Self::load`], and no other task may access the elements.
    #[inline(always)]
    pub unsafe fn store<T: Real, S: Simd>(
        &self,
        row: usize,
        column: usize,
        mut vector: SimdVector<T, S>,
        rounding: Option<&StochasticRounding>,
    ) {
        macro_rules! encode {
            ($element:ty, |$x:ident, $lane:pat_param| $convert:expr) => {{
                let elements = self.ptr_at::<$element>(row, column);
                for (lane, &mut $x) in vector.as_mut_slice().iter_mut().enumerate() {
                    let $lane = lane;
                    *elements.add(lane) = $convert;
                }
            }};
        }
        // SAFETY: one vector of `self.dtype` elements is in bounds, and this task owns it.
        unsafe {
            if self.dtype == T::DTYPE {
                return vector.store(self.ptr_at(row, column));
            }
            let noise = rounding.map(|rounding| [rounding.generate_noise(vector.simd(), row, column)]);
            match (self.dtype, noise.as_ref().map(|noise| bytemuck::cast_slice::<_, u32>(noise))) {
                (Dtype::Bf16, Some(noise)) => {
                    encode!(u16, |x, lane| to_bf16_stochastic(x.as_f32(), noise[lane]))
                }
                (Dtype::F16, noise) => {
                    if let Some(noise) = noise {
                        for (x, &noise) in vector.as_mut_slice().iter_mut().zip(noise) {
                            *x = T::from_f32(round_f16_stochastic(x.as_f32(), noise));
                        }
                    }
                    encode_f16(vector, self.ptr_at(row, column))
                }
                (Dtype::Bf16, None) => encode!(u16, |x, _| to_bf16(x.as_f32())),
                _ if T::DTYPE == Dtype::F64 => encode!(f32, |x, _| x.as_f32()),
                _ => encode!(f64, |x, _| x.as_f64()),
            }
        }
    }
}

/// A tile of the weights, and the destinations of its new values.
#[derive(Clone, Copy)]
pub struct WeightPanels {
    pub source: Panel,
    /// `source` again, or the buffer for the delta.
    pub target: Panel,
    pub rounding: Option<StochasticRounding>,
    pub low_precision: Option<Panel>,
}

/// The dtypes and the output of a pass. Common configurations get specialized code.
#[derive(Clone, Copy)]
pub struct DtypeConfig {
    pub gradient: Dtype,
    pub weights: Dtype,
    pub low_precision: Option<Dtype>,
    pub in_place: bool,
}

impl WeightPanels {
    pub fn matches_config(&self, config: DtypeConfig) -> bool {
        [self.source.dtype, self.target.dtype] == [config.weights; 2]
            && self.low_precision.map(|low_precision| low_precision.dtype) == config.low_precision
            && self
                .low_precision
                .is_none_or(|low_precision| low_precision.row_stride == self.source.row_stride)
            && (self.source.start == self.target.start) == config.in_place
    }

    #[inline(always)]
    pub fn specialize(&self, config: DtypeConfig) -> Self {
        let source = Panel { dtype: config.weights, ..self.source };
        let low_precision = self.low_precision.unwrap_or(source).start;
        Self {
            source,
            target: if config.in_place { source } else { Panel { dtype: config.weights, ..self.target } },
            rounding: (config.weights.size() == 2).then_some(self.rounding.unwrap_or_default()),
            // A copy that matches a configuration has the row stride of the weights.
            low_precision: config.low_precision.map(|dtype| Panel { start: low_precision, dtype, ..source }),
        }
    }

    #[inline(always)]
    pub fn next_row(&mut self) {
        (self.source, self.target) = (self.source.skip_rows(1), self.target.skip_rows(1));
        (self.rounding, self.low_precision) = (
            self.rounding.map(|rounding| rounding.offset_by(1, 0)),
            self.low_precision.map(|low_precision| low_precision.skip_rows(1)),
        );
    }

    /// # Safety
    /// As for [`Panel::store`].
    #[inline(always)]
    pub unsafe fn store<T: Real, S: Simd>(&self, column: usize, vector: SimdVector<T, S>) {
        // SAFETY: the target and the copy have one shape, so the vector is in bounds for both.
        unsafe {
            self.target.store(0, column, vector, self.rounding.as_ref());
            if let Some(low_precision) = &self.low_precision {
                low_precision.store(0, column, vector, None);
            }
        }
    }
}

/// Evenly spaced elements.
#[derive(Clone, Copy)]
pub struct StridedLine {
    pub start: Address,
    pub dtype: Dtype,
    /// In elements.
    pub stride: isize,
}

impl StridedLine {
    /// Each element as a row of its own.
    #[inline(always)]
    pub fn as_column(self) -> Panel {
        Panel { start: self.start, dtype: self.dtype, row_stride: self.stride }
    }

    /// [`Self::as_column`], and the length of the prefix of `len` that full vectors can access.
    #[inline(always)]
    fn split_vectorized<T: Real, S: Simd>(self, len: usize) -> (Panel, usize) {
        let vectorized_len = if self.stride == 1 { len - len % SimdVector::<T, S>::LEN } else { 0 };
        (self.as_column(), vectorized_len)
    }

    /// # Safety
    /// `len` elements of the line must be readable, and of `out` writable.
    #[inline(always)]
    pub unsafe fn read<T: Real, S: Simd>(self, simd: S, out: *mut T, len: usize) {
        let (panel, vectorized_len) = self.split_vectorized::<T, S>(len);
        // SAFETY: every offset is below `len`.
        unsafe {
            for offset in (0..vectorized_len).step_by(SimdVector::<T, S>::LEN) {
                panel.load(simd, 0, offset).store(out.add(offset));
            }
            for offset in vectorized_len..len {
                panel.load(pulp::Scalar::new(), offset, 0).store(out.add(offset));
            }
        }
    }

    /// Rounds to the nearest.
    ///
    /// # Safety
    /// `len` elements of the line must be writable, and of `values` readable.
    #[inline(always)]
    pub unsafe fn write<T: Real, S: Simd>(self, simd: S, values: *const T, len: usize) {
        let (panel, vectorized_len) = self.split_vectorized::<T, S>(len);
        // SAFETY: every offset is below `len`.
        unsafe {
            for offset in (0..vectorized_len).step_by(SimdVector::<T, S>::LEN) {
                panel.store(0, offset, SimdVector::load(simd, values.add(offset)), None);
            }
            for offset in vectorized_len..len {
                panel.store(offset, 0, SimdVector::load(pulp::Scalar::new(), values.add(offset)), None);
            }
        }
    }
}
