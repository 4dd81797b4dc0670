//! Element types.

use std::fmt;

/// The type of a tensor's elements.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, bytemuck_derive::NoUninit)]
#[repr(u32)]
pub enum Dtype {
    /// IEEE single precision.
    #[default]
    F32,
    /// IEEE double precision.
    F64,
    /// Brain floating point: the upper half of an f32.
    Bf16,
    /// IEEE half precision.
    F16,
    /// Signed 64-bit integers. Only step counts have this type.
    I64,
}

impl Dtype {
    /// Bytes per element.
    pub const fn size(self) -> usize {
        match self {
            Self::F64 | Self::I64 => 8,
            Self::F32 => 4,
            Self::Bf16 | Self::F16 => 2,
        }
    }

    /// The machine epsilon of [`Self::compute_dtype`].
    pub(crate) fn epsilon(self) -> f64 {
        if self == Self::F64 { f64::EPSILON } else { f32::EPSILON.into() }
    }

    /// The type of the arithmetic, and of the state, for weights of this type.
    pub(crate) fn compute_dtype(self) -> Self {
        if self == Self::F64 { Self::F64 } else { Self::F32 }
    }
}

impl fmt::Display for Dtype {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::F32 => "f32",
            Self::F64 => "f64",
            Self::Bf16 => "bf16",
            Self::F16 => "f16",
            Self::I64 => "i64",
        })
    }
}

mod sealed {
    pub trait Sealed {}
}

/// A Rust type whose slices can be passed to a step.
pub trait Element: sealed::Sealed + Copy {
    /// The matching [`Dtype`].
    const DTYPE: Dtype;
}

macro_rules! elements {
    ($($type:ty => $dtype:ident),*) => {$(
        impl sealed::Sealed for $type {}
        impl Element for $type {
            const DTYPE: Dtype = Dtype::$dtype;
        }
    )*};
}
elements!(f32 => F32, f64 => F64, half::bf16 => Bf16, half::f16 => F16, i64 => I64);
