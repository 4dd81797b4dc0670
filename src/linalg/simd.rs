//! SIMD vectors of f32 or f64 behind ordinary operators, for the instruction set chosen at run time.

use std::ops::{Add, Div, Mul, Sub};

use bytemuck::Pod;
use pulp::Simd;

use crate::dtype::Dtype;
use crate::error::{Result, error};

/// A type that arithmetic runs in: f32 or f64.
pub trait Real: num_traits::Float + faer::traits::RealField + Pod + Send + Sync {
    const DTYPE: Dtype;
    type Vector<S: Simd>: Pod;

    fn from_f64(x: f64) -> Self;
    fn from_f32(x: f32) -> Self;
    fn as_f64(self) -> f64;
    fn as_f32(self) -> f32;

    fn vector_splat<S: Simd>(simd: S, x: Self) -> Self::Vector<S>;
    fn vector_sum<S: Simd>(simd: S, a: Self::Vector<S>) -> Self;
    fn vector_sqrt<S: Simd>(simd: S, a: Self::Vector<S>) -> Self::Vector<S>;
    fn vector_abs<S: Simd>(simd: S, a: Self::Vector<S>) -> Self::Vector<S>;
    fn vector_add<S: Simd>(simd: S, a: Self::Vector<S>, b: Self::Vector<S>) -> Self::Vector<S>;
    fn vector_sub<S: Simd>(simd: S, a: Self::Vector<S>, b: Self::Vector<S>) -> Self::Vector<S>;
    fn vector_mul<S: Simd>(simd: S, a: Self::Vector<S>, b: Self::Vector<S>) -> Self::Vector<S>;
    fn vector_div<S: Simd>(simd: S, a: Self::Vector<S>, b: Self::Vector<S>) -> Self::Vector<S>;
    fn vector_min<S: Simd>(simd: S, a: Self::Vector<S>, b: Self::Vector<S>) -> Self::Vector<S>;
    fn vector_max<S: Simd>(simd: S, a: Self::Vector<S>, b: Self::Vector<S>) -> Self::Vector<S>;
    /// a·b + c.
    fn vector_mul_add<S: Simd>(simd: S, operands: [Self::Vector<S>; 3]) -> Self::Vector<S>;
    /// c where a > b, else d.
    fn vector_select_if_greater<S: Simd>(simd: S, operands: [Self::Vector<S>; 4]) -> Self::Vector<S>;
}

macro_rules! real {
    ($type:ty, $dtype:ident, $vector:ident: $splat:ident $sum:ident $mul_add:ident $greater:ident $select:ident,
     $($unary:ident = $pulp_unary:ident)*, $($binary:ident = $pulp_binary:ident)*) => {
        impl Real for $type {
            const DTYPE: Dtype = Dtype::$dtype;
            type Vector<S: Simd> = S::$vector;

            #[inline(always)]
            fn from_f64(x: f64) -> Self { x as Self }
            #[inline(always)]
            fn from_f32(x: f32) -> Self { x as Self }
            #[inline(always)]
            fn as_f64(self) -> f64 { self as f64 }
            #[inline(always)]
            fn as_f32(self) -> f32 { self as f32 }
            #[inline(always)]
            fn vector_splat<S: Simd>(simd: S, x: Self) -> S::$vector { simd.$splat(x) }
            #[inline(always)]
            fn vector_sum<S: Simd>(simd: S, a: S::$vector) -> Self { simd.$sum(a) }
            #[inline(always)]
            fn vector_mul_add<S: Simd>(simd: S, [a, b, c]: [S::$vector; 3]) -> S::$vector { simd.$mul_add(a, b, c) }
            #[inline(always)]
            fn vector_select_if_greater<S: Simd>(simd: S, [a, b, c, d]: [S::$vector; 4]) -> S::$vector {
                simd.$select(simd.$greater(a, b), c, d)
            }
            $(#[inline(always)]
            fn $unary<S: Simd>(simd: S, a: S::$vector) -> S::$vector { simd.$pulp_unary(a) })*
            $(#[inline(always)]
            fn $binary<S: Simd>(simd: S, a: S::$vector, b: S::$vector) -> S::$vector { simd.$pulp_binary(a, b) })*
        }
    };
}
real!(f32, F32, f32s: splat_f32s reduce_sum_f32s mul_add_e_f32s greater_than_f32s select_f32s,
    vector_sqrt = sqrt_f32s vector_abs = abs_f32s,
    vector_add = add_f32s vector_sub = sub_f32s vector_mul = mul_f32s
    vector_div = div_f32s vector_min = min_f32s vector_max = max_f32s);
real!(f64, F64, f64s: splat_f64s reduce_sum_f64s mul_add_e_f64s greater_than_f64s select_f64s,
    vector_sqrt = sqrt_f64s vector_abs = abs_f64s,
    vector_add = add_f64s vector_sub = sub_f64s vector_mul = mul_f64s
    vector_div = div_f64s vector_min = min_f64s vector_max = max_f64s);

/// Calls a function that is generic over [`Real`] for a dtype known at run time.
macro_rules! with_real {
    ($dtype:expr, $($function:ident)::+($($argument:expr),* $(,)?)) => {
        match $dtype {
            $crate::dtype::Dtype::F64 => $($function)::+::<f64>($($argument),*),
            _ => $($function)::+::<f32>($($argument),*),
        }
    };
}

/// Compiles `body` once for each instruction set, and runs the one that `arch` names with `simd` bound
/// to its token. Whatever the body calls must be inlined, or it is compiled for the baseline alone.
macro_rules! vectorize {
    ($arch:expr, |$simd:pat_param| $body:expr) => {
        match $arch {
            #[cfg(target_arch = "x86_64")]
            pulp::Arch::V4(token) => vectorize!(@on token, $simd, $body),
            #[cfg(target_arch = "x86_64")]
            pulp::Arch::V3(token) if std::arch::is_x86_feature_detected!("f16c") => {
                let body = $crate::linalg::simd::into_fn_once(#[inline(always)] || {
                    let $simd = token;
                    $body
                });
                // SAFETY: the token and the guard show that the processor has these features.
                #[allow(unused_unsafe, reason = "the caller may be in an unsafe block")]
                unsafe { $crate::linalg::simd::call_with_avx2(body) }
            }
            #[cfg(target_arch = "aarch64")]
            pulp::Arch::Neon(token) => vectorize!(@on token, $simd, $body),
            _ => {
                let $simd = pulp::Scalar::new();
                $body
            }
        }
    };
    (@on $token:ident, $simd:pat_param, $body:expr) => {
        pulp::Simd::vectorize($token, $crate::linalg::simd::into_fn_once(#[inline(always)] || {
            let $simd = $token;
            $body
        }))
    };
}
pub(crate) use {vectorize, with_real};

/// Makes a closure `FnOnce` only. Any other kind is called through a shim that `inline(always)` misses.
#[inline(always)]
pub fn into_fn_once<R>(closure: impl FnOnce() -> R) -> impl FnOnce() -> R {
    closure
}

/// pulp's own AVX2 level lacks the conversions of f16.
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2,fma,f16c,bmi1,bmi2,lzcnt,popcnt")]
pub fn call_with_avx2<R>(body: impl FnOnce() -> R) -> R {
    body()
}

/// The widest instruction set of this processor that the environment variable `NYSTEP_MAX_SIMD` allows.
pub fn detect_arch() -> Result<pulp::Arch> {
    let arch = pulp::Arch::new();
    match std::env::var_os("NYSTEP_MAX_SIMD") {
        None => Ok(arch),
        Some(name) if name == "avx2" => Ok(narrow_arch(arch, 32).unwrap_or(arch)),
        Some(name) if name == "scalar" => Ok(pulp::Arch::Scalar),
        Some(name) => Err(error!(InvalidArgument, "NYSTEP_MAX_SIMD is {name:?}; expected avx2 or scalar")),
    }
}

/// The narrower instruction set that processes rows of this many bytes as fast as `arch`, if there is one.
#[cfg_attr(not(target_arch = "x86_64"), expect(unused_variables, reason = "NEON has one vector width"))]
pub fn narrow_arch(arch: pulp::Arch, bytes: usize) -> Option<pulp::Arch> {
    match arch {
        #[cfg(target_arch = "x86_64")]
        pulp::Arch::V4(token) if bytes <= 32 => Some(pulp::Arch::V3(*token)),
        _ => None,
    }
}

/// Prefetches a cache line into the first level, or with `TO_L2` into the second, which can have many more requests
/// outstanding. Any address is allowed.
#[inline(always)]
pub fn prefetch<const TO_L2: bool, T>(address: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults, and SSE is part of x86-64.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T0, _MM_HINT_T1, _mm_prefetch};
        if TO_L2 {
            _mm_prefetch(address.cast(), _MM_HINT_T1)
        } else {
            _mm_prefetch(address.cast(), _MM_HINT_T0)
        }
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a prefetch never faults, and changes neither memory nor flags.
    unsafe {
        use std::arch::asm;
        if TO_L2 {
            asm!("prfm pldl2keep, [{}]", in(reg) address, options(readonly, nostack, preserves_flags))
        } else {
            asm!("prfm pldl1keep, [{}]", in(reg) address, options(readonly, nostack, preserves_flags))
        }
    }
}

/// The offsets of vectors that cover `len` elements, which must fill at least one. The last two can overlap.
#[inline(always)]
pub fn iter_covering_offsets(len: usize, lane_count: usize) -> impl Iterator<Item = usize> {
    (0..len.div_ceil(lane_count)).map(move |index| (index * lane_count).min(len - lane_count))
}

/// Elements in the widest vector.
pub const MAX_LANES: usize = 16;

#[derive(Clone, Copy)]
pub struct SimdVector<T: Real, S: Simd>(T::Vector<S>, S);

impl<T: Real, S: Simd> SimdVector<T, S> {
    pub const LEN: usize = size_of::<T::Vector<S>>() / size_of::<T>();
    /// NEON's minimum and maximum propagate a NaN, unlike those of x86 and of scalar code.
    const IS_NEON: bool = cfg!(target_arch = "aarch64") && Self::LEN > 1;

    #[inline(always)]
    pub fn simd(self) -> S {
        self.1
    }

    #[inline(always)]
    pub fn as_mut_slice(&mut self) -> &mut [T] {
        // SAFETY: a vector is `LEN` elements without padding.
        unsafe { std::slice::from_raw_parts_mut((&raw mut self.0).cast(), Self::LEN) }
    }

    #[inline(always)]
    pub fn splat(simd: S, x: T) -> Self {
        Self(T::vector_splat(simd, x), simd)
    }

    #[inline(always)]
    pub fn splat_f64(simd: S, x: f64) -> Self {
        Self::splat(simd, T::from_f64(x))
    }

    /// # Safety
    /// `LEN` elements must be readable.
    #[inline(always)]
    pub unsafe fn load(simd: S, pointer: *const T) -> Self {
        // SAFETY: guaranteed by the caller.
        Self(unsafe { pointer.cast::<T::Vector<S>>().read_unaligned() }, simd)
    }

    /// Repeats the eight bytes at `pointer`: two f32 numbers.
    ///
    /// # Safety
    /// They must be readable.
    #[inline(always)]
    pub unsafe fn splat_pair(simd: S, pointer: *const T) -> Self {
        // SAFETY: guaranteed by the caller.
        Self(bytemuck::cast(simd.splat_f64s(unsafe { pointer.cast::<f64>().read_unaligned() })), simd)
    }

    /// # Safety
    /// `LEN` elements must be writable.
    #[inline(always)]
    pub unsafe fn store(self, pointer: *mut T) {
        // SAFETY: guaranteed by the caller.
        unsafe { pointer.cast::<T::Vector<S>>().write_unaligned(self.0) }
    }

    /// self·factor + term.
    #[inline(always)]
    pub fn mul_add(self, factor: Self, term: Self) -> Self {
        Self(T::vector_mul_add(self.1, [self.0, factor.0, term.0]), self.1)
    }

    /// `value` where self > threshold, else 0.
    #[inline(always)]
    pub fn select_if_greater(self, threshold: Self, value: Self) -> Self {
        let zero = Self::splat_f64(self.1, 0.0);
        Self(T::vector_select_if_greater(self.1, [self.0, threshold.0, value.0, zero.0]), self.1)
    }

    #[inline(always)]
    pub fn sqrt(self) -> Self {
        Self(T::vector_sqrt(self.1, self.0), self.1)
    }

    #[inline(always)]
    pub fn abs(self) -> Self {
        Self(T::vector_abs(self.1, self.0), self.1)
    }

    /// `other` where self is NaN.
    #[inline(always)]
    pub fn min(self, other: Self) -> Self {
        if Self::IS_NEON {
            return Self(T::vector_select_if_greater(self.1, [other.0, self.0, self.0, other.0]), self.1);
        }
        Self(T::vector_min(self.1, self.0, other.0), self.1)
    }

    /// `other` where self is NaN.
    #[inline(always)]
    pub fn max(self, other: Self) -> Self {
        if Self::IS_NEON {
            return Self(T::vector_select_if_greater(self.1, [self.0, other.0, self.0, other.0]), self.1);
        }
        Self(T::vector_max(self.1, self.0, other.0), self.1)
    }

    #[inline(always)]
    pub fn clamp_abs(self, limit: T) -> Self {
        self.max(Self::splat(self.1, -limit)).min(Self::splat(self.1, limit))
    }

    #[inline(always)]
    pub fn sum(self) -> T {
        T::vector_sum(self.1, self.0)
    }
}

macro_rules! operators {
    ($($op:ident $method:ident $real:ident),*) => {$(
        impl<T: Real, S: Simd> $op for SimdVector<T, S> {
            type Output = Self;
            #[inline(always)]
            fn $method(self, other: Self) -> Self {
                Self(T::$real(self.1, self.0, other.0), self.1)
            }
        }
    )*};
}
operators!(Add add vector_add, Sub sub vector_sub, Mul mul vector_mul, Div div vector_div);

#[cfg(test)]
mod tests {
    use super::*;

    fn check_bounds<T: Real>(arch: pulp::Arch) {
        vectorize!(arch, |simd| {
            let splat = |x| SimdVector::<T, _>::splat_f64(simd, x);
            for (x, expected_min, expected_max) in [(f64::NAN, 2.0, 2.0), (1.0, 1.0, 2.0), (3.0, 2.0, 3.0)] {
                let x = splat(std::hint::black_box(x));
                assert_eq!(x.min(splat(2.0)).sum(), splat(expected_min).sum());
                assert_eq!(x.max(splat(2.0)).sum(), splat(expected_max).sum());
            }
        });
    }

    #[test]
    fn a_bound_replaces_a_nan_on_every_instruction_set() {
        for arch in [pulp::Arch::Scalar, pulp::Arch::new()] {
            check_bounds::<f32>(arch);
            check_bounds::<f64>(arch);
        }
    }
}
