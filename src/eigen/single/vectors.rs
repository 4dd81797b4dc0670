//! Contiguous vectors in the operator's type, and parallel operations on them.
//!
//! Each vector is padded with zeros to a whole number of SIMD vectors.

use std::ops::Range;

use faer::MatRef;

use super::kernels::{self, ROTATION_ROWS};
use crate::dtype::Dtype;
use crate::eigen::operator::{Operator, create_nonfinite_error};
use crate::eigen::panels::PanelOps;
use crate::error::Result;
use crate::linalg::float_ptr::FloatPtr;
use crate::linalg::simd::{MAX_LANES, vectorize, with_real};
use crate::memory::{ALIGN, Address, Block, ensure_headroom};
use crate::random::{mix_key, sample_gaussian};

pub struct VectorSet<'a> {
    ops: PanelOps<'a>,
    /// Each holds `block_len` vectors.
    blocks: Vec<Block>,
    block_len: usize,
    /// The distance between vectors, in elements.
    stride: usize,
}

impl<'a> VectorSet<'a> {
    /// Allocates `count` vectors, which are initially zero.
    pub fn new(ops: PanelOps<'a>, count: usize) -> Result<Self> {
        // An odd number of cache lines keeps equal rows of different vectors in different sets of the cache.
        let vector_bytes =
            ((ops.order.next_multiple_of(MAX_LANES) * ops.dtype.size()).div_ceil(ALIGN) | 1) * ALIGN;
        let mut set =
            Self { ops, blocks: Vec::new(), block_len: count, stride: vector_bytes / ops.dtype.size() };
        set.reserve(count)?;
        Ok(set)
    }

    /// Adds zero vectors, in multiples of the initial count, until there are at least `count`.
    pub fn reserve(&mut self, count: usize) -> Result<()> {
        while self.blocks.len() * self.block_len < count {
            let bytes = (self.stride * self.ops.dtype.size()).saturating_mul(self.block_len);
            self.blocks.push(Block::zeroed(bytes, "the eigensolver's vectors")?);
        }
        Ok(())
    }

    fn get_address(&self, index: usize) -> Address {
        self.blocks[index / self.block_len]
            .start()
            .add(index % self.block_len * self.stride * self.ops.dtype.size())
    }

    fn iterate_elements(&self, index: usize) -> impl Iterator<Item = f64> {
        let array = FloatPtr { start: self.get_address(index), dtype: self.ops.dtype };
        // SAFETY: the elements are in bounds, and writes need a mutable borrow.
        (0..self.ops.order).map(move |row| unsafe { array.read(row as isize) })
    }

    pub fn copy_to(&self, index: usize, target: &mut [f64]) {
        target.iter_mut().zip(self.iterate_elements(index)).for_each(|(target, x)| *target = x);
    }

    /// The largest magnitude in a vector. It is not finite if any element is not.
    pub fn compute_max_abs(&self, index: usize) -> f64 {
        f64::from_bits(self.iterate_elements(index).map(|x| x.abs().to_bits()).fold(0, u64::max))
    }

    /// Fills a vector with standard normal numbers.
    pub fn fill_gaussian(&mut self, index: usize, key: u64) {
        let array = FloatPtr { start: self.get_address(index), dtype: self.ops.dtype };
        let key = mix_key(key, 0);
        let arch = self.ops.context.arch;
        // SAFETY: the rows are within the vector, and the bands are disjoint.
        self.ops.map_bands(|rows| unsafe {
            vectorize!(arch, |_| {
                for row in rows {
                    array.write(row, sample_gaussian(key, row as u32).into());
                }
            })
        });
    }

    /// target ← A · source, without the operator's scale.
    pub fn multiply(&mut self, operator: &mut Operator, source: usize, target: usize) -> Result<()> {
        assert!(
            source != target && operator.ops.order == self.ops.order && operator.ops.dtype == self.ops.dtype
        );
        // SAFETY: the vectors are distinct, and `self` is borrowed mutably.
        unsafe { operator.multiply_vector(self.get_address(source), self.get_address(target)) }
    }

    /// The inner product of two vectors. It fails if that is not finite.
    pub fn compute_dot(&self, source: usize, target: usize) -> Result<f64> {
        Ok(self.compute_dots(source..source + 1, [target])?[0][0])
    }

    fn compute_dots<const N: usize>(
        &self,
        sources: Range<usize>,
        targets: [usize; N],
    ) -> Result<Vec<[f64; N]>> {
        let sources: Vec<Address> = sources.map(|index| self.get_address(index)).collect();
        let targets = targets.map(|index| self.get_address(index));
        // SAFETY: the vectors are in the set, and writes need a mutable borrow.
        let dots = unsafe {
            match self.ops.dtype {
                Dtype::F64 => kernels::compute_dots::<f64, N>(&self.ops, &sources, targets),
                _ => kernels::compute_dots::<f32, N>(&self.ops, &sources, targets),
            }
        };
        if dots.as_flattened().iter().all(|dot| dot.is_finite()) {
            Ok(dots)
        } else {
            Err(create_nonfinite_error())
        }
    }

    /// target ← `factor` · target + Σ coefficient · source, for `terms` of (source, coefficient). Returns its norm.
    pub fn combine(&mut self, target: usize, factor: f64, terms: &[(usize, f64)]) -> f64 {
        self.combine_each(
            [target],
            factor,
            terms.iter().map(|&(source, coefficient)| (source, [coefficient])),
        )[0]
    }

    fn combine_each<const N: usize>(
        &mut self,
        targets: [usize; N],
        factor: f64,
        terms: impl Iterator<Item = (usize, [f64; N])>,
    ) -> [f64; N] {
        let locate = |(source, coefficients)| {
            assert!(!targets.contains(&source));
            (self.get_address(source), coefficients)
        };
        let terms: Vec<_> = terms.map(locate).collect();
        let targets = targets.map(|index| self.get_address(index));
        // SAFETY: the vectors are in the set, no target is a source, and `self` is borrowed mutably.
        unsafe {
            match self.ops.dtype {
                Dtype::F64 => kernels::combine::<f64, N>(&self.ops, targets, factor, &terms),
                _ => kernels::combine::<f32, N>(&self.ops, targets, factor, &terms),
            }
        }
    }

    /// Removes from each of `targets` its components along the orthonormal `sources`. Returns them, and the norms that
    /// remain.
    pub fn project_out<const N: usize>(
        &mut self,
        sources: Range<usize>,
        targets: [usize; N],
    ) -> Result<(Vec<[f64; N]>, [f64; N])> {
        let components = self.compute_dots(sources.clone(), targets)?;
        let norms =
            self.combine_each(targets, 1.0, sources.zip(components.iter().map(|dots| dots.map(|dot| -dot))));
        Ok((components, norms))
    }

    /// Replaces the first vectors by the product of the first `coefficients.nrows()` vectors with `coefficients`.
    /// Neither dimension may exceed the initial count.
    pub fn rotate(&mut self, coefficients: MatRef<f64>) -> Result<()> {
        assert!(coefficients.nrows() <= self.block_len && coefficients.ncols() <= self.block_len);
        let buffer_bytes =
            (coefficients.nrows() + 64 * ROTATION_ROWS) * coefficients.ncols() * size_of::<f64>();
        ensure_headroom(buffer_bytes, "the rotation of the eigensolver's vectors")?;
        // SAFETY: the first block has that many vectors, and `self` is borrowed mutably.
        unsafe {
            with_real!(
                self.ops.dtype,
                kernels::rotate(&self.ops, self.get_address(0), self.stride, coefficients)
            )
        };
        Ok(())
    }
}
