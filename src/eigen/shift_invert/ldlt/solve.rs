//! Solves with the factor for a row-major block of `W` columns: one vector, or a panel. Each entry of L is read once in
//! each direction.

use pulp::{Arch, Simd};

use super::{Ldlt, Supernode};
use crate::eigen::panels::WIDTH;
use crate::linalg::simd::{SimdVector, vectorize};

/// The columns of a supernode that share each load of a row.
const GROUP_LEN: usize = 4;

struct SupernodeRef<'a> {
    first: usize,
    column_count: usize,
    /// The rows from `first` on that are adjacent: those of the diagonal block, or all.
    adjacent_count: usize,
    /// The other rows.
    pattern: &'a [u32],
    values: &'a [f64],
}

/// target ← target + factor · source.
#[inline(always)]
fn add_multiple<S: Simd, const W: usize>(simd: S, target: &mut [f64; W], factor: f64, source: &[f64; W]) {
    let lane_count = SimdVector::<f64, S>::LEN;
    for part in 0..W / lane_count {
        // SAFETY: the vector is within the row.
        unsafe {
            let target = target.as_mut_ptr().add(part * lane_count);
            let source = SimdVector::load(simd, source.as_ptr().add(part * lane_count));
            SimdVector::splat(simd, factor).mul_add(source, SimdVector::load(simd, target)).store(target);
        }
    }
    for lane in W / lane_count * lane_count..W {
        target[lane] += factor * source[lane];
    }
}

impl SupernodeRef<'_> {
    /// A column from its diagonal entry down.
    #[inline(always)]
    fn get_column(&self, index: usize) -> &[f64] {
        let height = self.adjacent_count + self.pattern.len();
        &self.values[index * height + index..(index + 1) * height]
    }

    /// The entries of `LEN` columns from `start` on, in the later adjacent rows and in those of `pattern`.
    #[inline(always)]
    fn get_group<const LEN: usize>(&self, start: usize) -> [[&[f64]; LEN]; 2] {
        let mut parts = [[&[][..]; LEN]; 2];
        for offset in 0..LEN {
            let (block, below) =
                self.get_column(start + offset)[LEN - offset..].split_at(self.adjacent_count - start - LEN);
            parts[0][offset] = block;
            parts[1][offset] = &below[..self.pattern.len()];
        }
        parts
    }

    /// rows ← (LD)⁻¹ · rows, for the columns of this supernode.
    #[inline(always)]
    fn solve_lower<S: Simd, const W: usize>(&self, simd: S, rows: &mut [[f64; W]]) {
        let start = self.column_count / GROUP_LEN * GROUP_LEN;
        for group in 0..self.column_count / GROUP_LEN {
            self.substitute_forward::<S, W, GROUP_LEN>(simd, rows, group * GROUP_LEN);
        }
        match self.column_count - start {
            1 => self.substitute_forward::<S, W, 1>(simd, rows, start),
            2 => self.substitute_forward::<S, W, 2>(simd, rows, start),
            3 => self.substitute_forward::<S, W, 3>(simd, rows, start),
            _ => {}
        }
    }

    /// rows ← L⁻ᵀ · rows, for the same columns.
    #[inline(always)]
    fn solve_upper<S: Simd, const W: usize>(&self, simd: S, rows: &mut [[f64; W]]) {
        let start = self.column_count / GROUP_LEN * GROUP_LEN;
        match self.column_count - start {
            1 => self.substitute_backward::<S, W, 1>(simd, rows, start),
            2 => self.substitute_backward::<S, W, 2>(simd, rows, start),
            3 => self.substitute_backward::<S, W, 3>(simd, rows, start),
            _ => {}
        }
        for group in (0..self.column_count / GROUP_LEN).rev() {
            self.substitute_backward::<S, W, GROUP_LEN>(simd, rows, group * GROUP_LEN);
        }
    }

    /// Copies its rows to the start of `buffer`, and returns the same supernode in terms of that copy.
    #[inline(always)]
    fn gather(&self, rows: &[f64], buffer: &mut [f64]) -> Self {
        let (block, below) = buffer.split_at_mut(self.column_count);
        block.copy_from_slice(&rows[self.first..][..self.column_count]);
        for (copy, &row) in below.iter_mut().zip(self.pattern) {
            *copy = rows[row as usize];
        }
        Self { first: 0, adjacent_count: self.column_count + self.pattern.len(), pattern: &[], ..*self }
    }

    /// The forward substitution with `LEN` columns from `start` on, and the division by their pivots.
    #[inline(always)]
    fn substitute_forward<S: Simd, const W: usize, const LEN: usize>(
        &self,
        simd: S,
        rows: &mut [[f64; W]],
        start: usize,
    ) {
        let first = self.first + start;
        let mut negated = [[0.0; W]; LEN];
        for offset in 0..LEN {
            let column = self.get_column(start + offset);
            let solved = std::mem::replace(&mut rows[first + offset], [0.0; W]);
            add_multiple(simd, &mut rows[first + offset], column[0].recip(), &solved);
            add_multiple(simd, &mut negated[offset], -1.0, &solved);
            for distance in 1..LEN - offset {
                add_multiple(simd, &mut rows[first + offset + distance], column[distance], &negated[offset]);
            }
        }
        let [block, below] = self.get_group::<LEN>(start);
        let adjacent = &mut rows[first + LEN..self.first + self.adjacent_count];
        let vectorised_count = if W == 1 {
            add_columns(simd, adjacent.as_flattened_mut(), block, negated.as_flattened())
        } else {
            0
        };
        for (index, row) in adjacent.iter_mut().enumerate().skip(vectorised_count) {
            add_terms(simd, row, block, index, &negated);
        }
        for (index, &row) in self.pattern.iter().enumerate() {
            add_terms(simd, &mut rows[row as usize], below, index, &negated);
        }
    }

    /// The backward substitution with the same columns.
    #[inline(always)]
    fn substitute_backward<S: Simd, const W: usize, const LEN: usize>(
        &self,
        simd: S,
        rows: &mut [[f64; W]],
        start: usize,
    ) {
        let first = self.first + start;
        let [block, below] = self.get_group::<LEN>(start);
        let mut sums = [[0.0; W]; LEN];
        for (index, &row) in self.pattern.iter().enumerate() {
            for (sum, column) in sums.iter_mut().zip(below) {
                add_multiple(simd, sum, column[index], &rows[row as usize]);
            }
        }
        let adjacent = &rows[first + LEN..self.first + self.adjacent_count];
        let vectorised_count =
            if W == 1 { add_dots(simd, sums.as_flattened_mut(), block, adjacent.as_flattened()) } else { 0 };
        for (index, row) in adjacent.iter().enumerate().skip(vectorised_count) {
            for (sum, column) in sums.iter_mut().zip(block) {
                add_multiple(simd, sum, column[index], row);
            }
        }
        for offset in (0..LEN).rev() {
            let column = self.get_column(start + offset);
            for distance in 1..LEN - offset {
                add_multiple(simd, &mut sums[offset], column[distance], &rows[first + offset + distance]);
            }
            add_multiple(simd, &mut rows[first + offset], -1.0, &sums[offset]);
        }
    }
}

/// row ← row + Σ column\[`index`\] · source.
#[inline(always)]
fn add_terms<S: Simd, const W: usize, const LEN: usize>(
    simd: S,
    row: &mut [f64; W],
    columns: [&[f64]; LEN],
    index: usize,
    sources: &[[f64; W]; LEN],
) {
    let mut sum = *row;
    for (column, source) in columns.iter().zip(sources) {
        add_multiple(simd, &mut sum, column[index], source);
    }
    *row = sum;
}

/// target ← target + Σ factor · column, for as many whole SIMD vectors as `target` has. Returns their element count.
#[inline(always)]
fn add_columns<S: Simd, const LEN: usize>(
    simd: S,
    target: &mut [f64],
    columns: [&[f64]; LEN],
    factors: &[f64],
) -> usize {
    let (target, _) = S::as_mut_simd_f64s(target);
    let columns = view_as_simd::<S, LEN>(columns, target.len());
    for (index, sum) in target.iter_mut().enumerate() {
        for (column, &factor) in columns.iter().zip(factors) {
            *sum = simd.mul_add_e_f64s(simd.splat_f64s(factor), column[index], *sum);
        }
    }
    target.len() * S::F64_LANES
}

/// Adds the inner product of each column with `source` to `totals`, for as many whole SIMD vectors as `source` has.
/// Returns their element count.
#[inline(always)]
fn add_dots<S: Simd, const LEN: usize>(
    simd: S,
    totals: &mut [f64],
    columns: [&[f64]; LEN],
    source: &[f64],
) -> usize {
    let (source, _) = S::as_simd_f64s(source);
    if source.is_empty() {
        return 0;
    }
    let columns = view_as_simd::<S, LEN>(columns, source.len());
    let mut sums = [simd.splat_f64s(0.0); LEN];
    for (index, &term) in source.iter().enumerate() {
        for (sum, column) in sums.iter_mut().zip(columns) {
            *sum = simd.mul_add_e_f64s(column[index], term, *sum);
        }
    }
    for (total, sum) in totals.iter_mut().zip(sums) {
        *total += simd.reduce_sum_f64s(sum);
    }
    source.len() * S::F64_LANES
}

#[inline(always)]
fn view_as_simd<S: Simd, const LEN: usize>(columns: [&[f64]; LEN], len: usize) -> [&[S::f64s]; LEN] {
    let mut views = [&[][..]; LEN];
    for (view, column) in views.iter_mut().zip(columns) {
        *view = &S::as_simd_f64s(column).0[..len];
    }
    views
}

impl Ldlt {
    #[inline(always)]
    fn borrow_supernode(&self, node: &Supernode) -> SupernodeRef<'_> {
        SupernodeRef {
            first: node.columns.start,
            column_count: node.columns.len(),
            adjacent_count: node.columns.len(),
            pattern: self.structure.get_pattern(node),
            values: &self.values[node.first_value..],
        }
    }

    /// y ← (LDLᵀ)⁻¹ x.
    pub fn solve<const W: usize>(&mut self, arch: Arch, x: &[[f64; W]], y: &mut [[f64; W]]) {
        const { assert!(W == 1 || W == WIDTH) };
        let permutation = &self.structure.permutation;
        let order = permutation.len();
        // SAFETY: the block has `WIDTH` elements for each index, and `self` is borrowed mutably.
        let rows = unsafe {
            std::slice::from_raw_parts_mut(self.permuted.start().cast::<[f64; W]>(), order * (WIDTH / W))
        };
        let (rows, buffer) = rows.split_at_mut(order);
        vectorize!(arch, |simd| {
            for (row, &index) in rows.iter_mut().zip(permutation) {
                *row = x[index as usize];
            }
            if W == 1 {
                self.solve_vector(simd, rows.as_flattened_mut(), buffer.as_flattened_mut());
            } else {
                for node in &self.structure.supernodes {
                    self.borrow_supernode(node).solve_lower(simd, rows);
                }
                for node in self.structure.supernodes.iter().rev() {
                    self.borrow_supernode(node).solve_upper(simd, rows);
                }
            }
            for (row, &index) in rows.iter().zip(permutation) {
                y[index as usize] = *row;
            }
        });
    }

    /// x ← (LDLᵀ)⁻¹ x in the factor's order. A wide supernode is vectorised along its rows, which `buffer` makes
    /// adjacent.
    #[inline(always)]
    fn solve_vector<S: Simd>(&self, simd: S, x: &mut [f64], buffer: &mut [f64]) {
        for segment in &self.narrow.segments {
            self.narrow.solve_lower(segment, x);
            if let Some(index) = segment.wide_index {
                let node = self.borrow_supernode(&self.structure.supernodes[index]);
                node.gather(x, buffer).solve_lower::<S, 1>(simd, buffer.as_chunks_mut().0);
                let (block, below) = buffer.split_at(node.column_count);
                x[node.first..][..block.len()].copy_from_slice(block);
                for (&row, &copy) in node.pattern.iter().zip(below) {
                    x[row as usize] = copy;
                }
            }
        }
        for segment in self.narrow.segments.iter().rev() {
            if let Some(index) = segment.wide_index {
                let node = self.borrow_supernode(&self.structure.supernodes[index]);
                node.gather(x, buffer).solve_upper::<S, 1>(simd, buffer.as_chunks_mut().0);
                x[node.first..][..node.column_count].copy_from_slice(&buffer[..node.column_count]);
            }
            self.narrow.solve_upper(segment, x);
        }
    }
}
