//! Element access to an array whose type, f32 or f64, is known only at run time.

use crate::dtype::Dtype;
use crate::memory::Address;

/// A pointer to an array of `dtype` elements.
#[derive(Clone, Copy)]
pub struct FloatPtr {
    pub start: Address,
    pub dtype: Dtype,
}

impl FloatPtr {
    /// # Safety
    /// The element at `offset` must be readable, and no other thread may write it.
    #[inline(always)]
    pub unsafe fn read(self, offset: isize) -> f64 {
        // SAFETY: guaranteed by the caller.
        unsafe {
            match self.dtype {
                Dtype::F64 => *self.start.cast::<f64>().offset(offset),
                _ => (*self.start.cast::<f32>().offset(offset)).into(),
            }
        }
    }

    /// # Safety
    /// The element at `index` must be writable, and no other thread may access it.
    #[inline(always)]
    pub unsafe fn write(self, index: usize, value: f64) {
        // SAFETY: guaranteed by the caller.
        unsafe {
            match self.dtype {
                Dtype::F64 => *self.start.cast::<f64>().add(index) = value,
                _ => *self.start.cast::<f32>().add(index) = value as f32,
            }
        }
    }
}
