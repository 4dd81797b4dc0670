//! The search against an enumeration of every byte, and its cost in region lookups.

use std::cell::Cell;
use std::collections::HashSet;

use super::{Region, Span, find_overlap};
use crate::memory::Address;
use crate::tensor::{Axis, Layout};

/// A view of 4-byte elements.
struct TestTensor {
    offset: isize,
    layout: Layout,
    is_written: bool,
}

impl TestTensor {
    /// `axes` holds each axis's length and stride.
    fn new(offset: isize, axes: &[(usize, isize)], is_written: bool) -> Self {
        let axes: Vec<_> = axes.iter().map(|&(len, stride)| Axis { len, stride }).collect();
        Self { offset, layout: Layout::new(&[], &[], &axes), is_written }
    }

    fn get_region(&self) -> Region<'_> {
        let start = Address::DANGLING.offset(4 * (self.offset + 1001));
        Region { start, element_size: 4, layout: Some(&self.layout), len: 0 }
    }

    fn list_offsets(&self) -> HashSet<isize> {
        let element_count = self.layout.axes().map(|axis| axis.len).product();
        (0..element_count).map(|index| self.offset + self.layout.columns.offset(index)).collect()
    }

    fn conflicts_with(&self, other: &Self) -> bool {
        (self.is_written || other.is_written) && !self.list_offsets().is_disjoint(&other.list_offsets())
    }
}

/// The result of the search, and the number of regions that it looked up.
fn search_views(views: &[TestTensor]) -> (Option<(usize, usize)>, usize) {
    let mut spans: Vec<_> = (views.iter().enumerate())
        .map(|(key, view)| Span { bytes: view.get_region().bytes(), is_written: view.is_written, key })
        .collect();
    let lookup_count = Cell::new(0);
    let pair = find_overlap(&mut spans, |key| {
        lookup_count.set(lookup_count.get() + 1);
        views[key].get_region()
    });
    (pair, lookup_count.get())
}

#[test]
fn the_search_agrees_with_an_enumeration_of_the_elements() {
    let mut random = fastrand::Rng::with_seed(0);
    let mut conflict_count = 0;
    for trial in 0..400 {
        let strides: &[isize] = [&[60, -60, 120][..], &[240, 12, -12], &[60, 24, 7, 0]][trial % 3];
        let draw_view = |random: &mut fastrand::Rng| {
            let [outer, middle] =
                [(); 2].map(|()| (random.usize(1..4), strides[random.usize(..strides.len())]));
            TestTensor::new(
                random.isize(0..300),
                &[outer, middle, (random.usize(1..4), 1)],
                random.u8(..4) > 0,
            )
        };
        let mut views: Vec<TestTensor> = Vec::new();
        for _ in 0..50 {
            let view = draw_view(&mut random);
            if !views.iter().any(|other| view.conflicts_with(other)) {
                views.push(view);
            }
        }
        assert_eq!(search_views(&views).0, None, "trial {trial}");
        for _ in 0..10 {
            let view = draw_view(&mut random);
            let has_conflict = views.iter().any(|other| view.conflicts_with(other));
            views.push(view);
            let (pair, _) = search_views(&views);
            assert_eq!(pair.is_some(), has_conflict, "trial {trial}");
            assert!(
                pair.is_none_or(
                    |(first, second)| first != second && views[first].conflicts_with(&views[second])
                )
            );
            conflict_count += usize::from(has_conflict);
            views.pop();
        }
    }
    assert!((1000..3900).contains(&conflict_count), "{conflict_count}");
}

#[test]
fn slices_of_one_array_take_a_linear_number_of_lookups() {
    const COUNT: isize = 2000;
    let slicings: [fn(isize) -> TestTensor; 4] = [
        // array[:, index]
        |index| TestTensor::new(index, &[(16, COUNT)], true),
        // array[::-1, index], alternating with array[::2, index]
        |index| match index % 2 {
            0 => TestTensor::new(15 * COUNT + index, &[(16, -COUNT)], true),
            _ => TestTensor::new(index, &[(8, 2 * COUNT)], true),
        },
        // array[:, index % 2, :, index / 2]
        |index| TestTensor::new(index % 2 * 2 * COUNT + index / 2, &[(3, 4 * COUNT), (4, COUNT / 2)], true),
        // Columns of weights, with one more column as the gradient of all of them.
        |index| TestTensor::new(index % 2 * index, &[(16, COUNT)], index % 2 == 1),
    ];
    for (index, slicing) in slicings.into_iter().enumerate() {
        let views: Vec<_> = (0..COUNT).map(slicing).collect();
        let (pair, lookup_count) = search_views(&views);
        assert_eq!(pair, None, "slicing {index}");
        assert!(lookup_count < 10 * views.len(), "slicing {index} took {lookup_count} lookups");
    }
}
