//! A supernodal LDLᵀ factorisation without pivoting, on faer's symbolic analysis. A dense matrix is one supernode.
//!
//! faer's numeric factorisation cannot be interrupted, and it and faer's solves call a dense kernel for every small
//! supernode.

mod narrow;
mod numeric;
mod solve;

use std::ops::Range;
use std::rc::Rc;

use faer::sparse::linalg::cholesky::supernodal::SymbolicSupernodalCholesky;

use crate::error::Result;
use crate::memory::{Block, allocate_filled, ensure_capacity};
use narrow::NarrowColumns;

const PURPOSE: &str = "the factorisation";
/// The supernodes that are reordered among themselves. Their rows stay in cache.
const WINDOW_LEN: usize = 2048;

/// Adjacent columns of the factor whose entries below their diagonal block are in the same rows. Their values are
/// column-major: the diagonal block, with D on its diagonal, above those rows.
struct Supernode {
    columns: Range<usize>,
    /// The positions of the rows below the diagonal block in [`Structure::rows`].
    pattern: Range<usize>,
    first_value: usize,
}

impl Supernode {
    #[inline(always)]
    fn height(&self) -> usize {
        self.columns.len() + self.pattern.len()
    }

    #[inline(always)]
    fn get_value_range(&self) -> Range<usize> {
        self.first_value..self.first_value + self.height() * self.columns.len()
    }
}

/// The positions of a factor's entries, which do not depend on the shift.
pub struct Structure {
    /// Each precedes those that it updates.
    supernodes: Vec<Supernode>,
    rows: Vec<u32>,
    /// The matrix's index for each of the factor's.
    permutation: Vec<u32>,
}

impl Structure {
    pub fn for_dense(order: usize) -> Result<Self> {
        let mut permutation = allocate_filled(order, 0, PURPOSE)?;
        permutation.iter_mut().zip(0..).for_each(|(entry, index)| *entry = index);
        let supernodes = vec![Supernode { columns: 0..order, pattern: 0..0, first_value: 0 }];
        Ok(Self { supernodes, rows: Vec::new(), permutation })
    }

    pub fn for_sparse(symbolic: &SymbolicSupernodalCholesky<u32>, permutation: &[u32]) -> Result<Self> {
        let mut structure = Self { supernodes: Vec::new(), rows: Vec::new(), permutation: Vec::new() };
        ensure_capacity(&mut structure.permutation, permutation.len(), PURPOSE)?;
        structure.permutation.extend_from_slice(permutation);
        ensure_capacity(&mut structure.supernodes, symbolic.n_supernodes(), PURPOSE)?;
        ensure_capacity(&mut structure.rows, symbolic.row_idx().len(), PURPOSE)?;
        for index in schedule_supernodes(symbolic)? {
            let first_row = structure.rows.len();
            structure.rows.extend_from_slice(symbolic.supernode(index).pattern());
            structure.supernodes.push(Supernode {
                columns: symbolic.supernode_begin()[index] as usize..symbolic.supernode_end()[index] as usize,
                pattern: first_row..structure.rows.len(),
                first_value: structure.count_values(),
            });
        }
        Ok(structure)
    }

    fn count_values(&self) -> usize {
        self.supernodes.last().map_or(0, |node| node.get_value_range().end)
    }

    #[inline(always)]
    fn get_pattern(&self, node: &Supernode) -> &[u32] {
        &self.rows[node.pattern.clone()]
    }
}

/// Orders the supernodes by their height in the elimination tree, and then by shape. Adjacent ones are then independent
/// and have loops of equal length. Small ones otherwise cost more in latency and mispredictions than in arithmetic.
fn schedule_supernodes(symbolic: &SymbolicSupernodalCholesky<u32>) -> Result<Vec<usize>> {
    // The height that each column's supernode has at least.
    let mut heights = allocate_filled(symbolic.nrows(), 0u32, PURPOSE)?;
    let mut keys = Vec::new();
    ensure_capacity(&mut keys, symbolic.n_supernodes(), PURPOSE)?;
    for index in 0..symbolic.n_supernodes() {
        let columns = symbolic.supernode_begin()[index] as usize..symbolic.supernode_end()[index] as usize;
        let pattern = symbolic.supernode(index).pattern();
        let height = heights[columns.clone()].iter().fold(0, |max, &height| height.max(max));
        if let Some(&parent) = pattern.first() {
            heights[parent as usize] = heights[parent as usize].max(height + 1);
        }
        keys.push(
            u64::from(height) << 32 | (columns.len().min(0xffff) << 16 | pattern.len().min(0xffff)) as u64,
        );
    }
    let mut schedule = Vec::new();
    ensure_capacity(&mut schedule, keys.len(), PURPOSE)?;
    schedule.extend(0..keys.len());
    schedule.chunks_mut(WINDOW_LEN).for_each(|window| window.sort_unstable_by_key(|&index| keys[index]));
    Ok(schedule)
}

pub struct Ldlt {
    structure: Rc<Structure>,
    values: Vec<f64>,
    narrow: NarrowColumns,
    /// A panel in the factor's order, aligned to cache lines. A solve with one vector keeps a supernode's rows after
    /// it.
    permuted: Block,
}

impl Ldlt {
    /// Whether its pivots prove that the matrix is positive definite.
    pub fn is_positive_definite(&self) -> bool {
        self.structure.supernodes.iter().all(|node| {
            self.values[node.get_value_range()].iter().step_by(node.height() + 1).all(|&pivot| pivot > 0.0)
        })
    }
}
