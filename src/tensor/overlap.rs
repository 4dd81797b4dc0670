//! Finds buffers of one step that share memory.
//!
//! Comparing address ranges is not enough: column slices of one matrix interleave and yet are disjoint.

use std::ops::Range;

use crate::memory::Address;
use crate::tensor::{Layout, MAX_DIMS};

/// The number of search steps after which two interleaved tensors are taken to overlap.
const SEARCH_BUDGET: usize = 1 << 20;
/// The most spans with intersecting ranges that are compared pair by pair without an attempt to separate them.
const MAX_PAIRWISE_SPANS: usize = 8;

/// The memory of one tensor.
#[derive(Clone, Copy)]
pub struct Region<'a> {
    pub start: Address,
    pub element_size: usize,
    /// `None` for a dense array of `len` elements.
    pub layout: Option<&'a Layout>,
    pub len: usize,
}

/// A term of a byte offset: `bytes` times an index of at most `max_index`.
#[derive(Clone, Copy, Default)]
struct OffsetTerm {
    bytes: i128,
    max_index: i128,
}

impl Region<'_> {
    pub fn bytes(&self) -> Range<i128> {
        let extent = self.layout.map_or(0..self.len as isize, |layout| layout.extent.clone());
        let address =
            |offset: isize| self.start.0.addr() as i128 + offset as i128 * self.element_size as i128;
        address(extent.start)..address(extent.end)
    }

    /// The terms whose sums are the offsets of all bytes from the lowest one.
    fn list_terms(&self) -> impl Iterator<Item = OffsetTerm> {
        let size = self.element_size as i128;
        let dense_run = if self.layout.is_some() { size } else { size * self.len as i128 };
        let axes = self.layout.into_iter().flat_map(Layout::axes);
        axes.map(move |axis| OffsetTerm {
            bytes: axis.stride.unsigned_abs() as i128 * size,
            max_index: axis.len as i128 - 1,
        })
        .chain([OffsetTerm { bytes: 1, max_index: dense_run - 1 }])
        .filter(|term| term.bytes > 0 && term.max_index > 0)
    }

    /// The largest stride below `bound`, in bytes, that skips memory which the smaller strides do not cover.
    fn find_gap_stride(&self, bound: i128) -> Option<i128> {
        let compute_inner_extent = |stride: i128| -> i128 {
            self.list_terms().filter(|term| term.bytes < stride).map(|term| term.bytes * term.max_index).sum()
        };
        (self.list_terms().map(|term| term.bytes))
            .filter(|&stride| stride < bound && stride > compute_inner_extent(stride) + 1)
            .max()
    }

    /// A range that holds (address − `origin`) mod `period` for each byte, provided that it ends by `period`.
    fn compute_residues(&self, origin: i128, period: i128) -> Range<i128> {
        let start = (self.bytes().start - origin).rem_euclid(period);
        let terms = self.list_terms().filter(|term| term.bytes % period != 0);
        start..start + 1 + terms.map(|term| term.bytes * term.max_index).sum::<i128>()
    }

    /// Whether some byte belongs to both.
    ///
    /// An offset up from the lowest byte of one and an offset down from the highest byte of the other must reach the
    /// same address, so the terms of both must be able to sum to the distance between those two bytes.
    pub fn overlaps(&self, other: &Self) -> bool {
        let mut terms = [OffsetTerm::default(); 2 * (MAX_DIMS + 1)];
        let mut count = 0;
        for term in self.list_terms().chain(other.list_terms()) {
            match terms[..count].iter_mut().find(|existing| existing.bytes == term.bytes) {
                Some(existing) => existing.max_index += term.max_index,
                None => (terms[count], count) = (term, count + 1),
            }
        }
        terms[..count].sort_unstable_by_key(|term| -term.bytes);
        can_sum_to(&terms[..count], other.bytes().end - 1 - self.bytes().start, &mut { SEARCH_BUDGET })
    }
}

fn can_sum_to(terms: &[OffsetTerm], total: i128, budget: &mut usize) -> bool {
    let Some((term, rest)) = terms.split_first() else { return total == 0 };
    let max_rest_sum: i128 = rest.iter().map(|term| term.bytes * term.max_index).sum();
    let min_index = (total - max_rest_sum + term.bytes - 1).div_euclid(term.bytes).max(0);
    (min_index..=term.max_index.min(total.div_euclid(term.bytes))).any(|index| {
        *budget = budget.saturating_sub(1);
        *budget == 0 || can_sum_to(rest, total - index * term.bytes, budget)
    })
}

/// A region's address range, with the caller's key for it.
pub struct Span<K> {
    pub bytes: Range<i128>,
    pub is_written: bool,
    pub key: K,
}

/// Two regions that share a byte, at least one of them written. It overwrites the spans' ranges, and allocates
/// nothing.
pub fn find_overlap<'a, K: Copy>(spans: &mut [Span<K>], region: impl Fn(K) -> Region<'a>) -> Option<(K, K)> {
    search_clusters(spans, i128::MAX, &region)
}

/// Splits `spans` into clusters whose ranges intersect, and searches each. The ranges are residues modulo
/// `period`, or addresses if that is `i128::MAX`.
fn search_clusters<'a, K: Copy>(
    mut spans: &mut [Span<K>],
    period: i128,
    region: &impl Fn(K) -> Region<'a>,
) -> Option<(K, K)> {
    spans.sort_unstable_by_key(|span| span.bytes.start);
    while let Some(first) = spans.first() {
        let mut end = first.bytes.end;
        let mut len = 1;
        while let Some(next) = spans.get(len).filter(|next| next.bytes.start < end) {
            end = end.max(next.bytes.end);
            len += 1;
        }
        let (cluster, rest) = spans.split_at_mut(len);
        if len > 1
            && cluster.iter().any(|span| span.is_written)
            && let Some(pair) = search_cluster(cluster, period, region)
        {
            return Some(pair);
        }
        spans = rest;
    }
    None
}

/// Slices of one array have intersecting address ranges, but disjoint residues modulo its row stride. Each level
/// of the recursion separates them along one more axis, whose stride is below `outer_period`.
fn search_cluster<'a, K: Copy>(
    spans: &mut [Span<K>],
    outer_period: i128,
    region: &impl Fn(K) -> Region<'a>,
) -> Option<(K, K)> {
    let strides = spans.iter().filter_map(|span| region(span.key).find_gap_stride(outer_period));
    let period = if spans.len() > MAX_PAIRWISE_SPANS { strides.reduce(compute_gcd) } else { None };
    let Some(period) = period else {
        sort_by_address(spans, region);
        return compare_pairs(spans, spans, region);
    };
    let origin = region(spans[0].key).bytes().start;
    for span in &mut *spans {
        span.bytes = region(span.key).compute_residues(origin, period);
    }
    // Residues that wrap around do not form a range, so those spans are compared by address.
    spans.sort_unstable_by_key(|span| span.bytes.end > period);
    let (bounded, wrapped) = spans.split_at_mut(spans.partition_point(|span| span.bytes.end <= period));
    let pair = search_clusters(bounded, period, region);
    if pair.is_some() || wrapped.is_empty() {
        return pair;
    }
    sort_by_address(bounded, region);
    sort_by_address(wrapped, region);
    compare_pairs(wrapped, wrapped, region)
        .or_else(|| compare_pairs(wrapped, bounded, region))
        .or_else(|| compare_pairs(bounded, wrapped, region))
}

fn sort_by_address<'a, K: Copy>(spans: &mut [Span<K>], region: &impl Fn(K) -> Region<'a>) {
    for span in &mut *spans {
        span.bytes = region(span.key).bytes();
    }
    spans.sort_unstable_by_key(|span| span.bytes.start);
}

/// Compares each of `firsts` with those of `seconds` that start within its range. Both are sorted by address.
fn compare_pairs<'a, K: Copy>(
    firsts: &[Span<K>],
    seconds: &[Span<K>],
    region: &impl Fn(K) -> Region<'a>,
) -> Option<(K, K)> {
    firsts.iter().find_map(|first| {
        let skipped = seconds.partition_point(|second| second.bytes.start < first.bytes.start);
        (seconds[skipped..].iter().take_while(|second| second.bytes.start < first.bytes.end))
            .filter(|second| (first.is_written || second.is_written) && !std::ptr::eq(first, *second))
            .find(|second| region(first.key).overlaps(&region(second.key)))
            .map(|second| (first.key, second.key))
    })
}

fn compute_gcd(first: i128, second: i128) -> i128 {
    if second == 0 { first } else { compute_gcd(second, first % second) }
}

#[cfg(test)]
mod tests;
