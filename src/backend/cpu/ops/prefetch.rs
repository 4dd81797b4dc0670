//! Prefetches a tile during a GEMM. It needs no vector register, so it overlaps the memory traffic with the
//! multiply-adds where [`super::pass::ElementwisePass`] itself cannot be interleaved.

use std::convert::Infallible;
use std::marker::PhantomData;

use pulp::Simd;

use super::pass::LoopBody;
use crate::backend::cpu::tensor::panel::Panel;
use crate::linalg::simd::{Real, prefetch};
use crate::linalg::thin_gemm::InterleavedOp;
use crate::memory::ALIGN;

/// A position in one of the tile's tensors. The increments are in bytes.
#[derive(Clone, Copy, Default)]
struct Stream {
    address: usize,
    line_increment: usize,
    /// From the end of a row's lines to the next row.
    row_increment: isize,
}

/// The progress through the inputs of a body `B`. A line is a cache line's length in elements of `T`.
#[derive(Clone, Copy)]
pub struct TilePrefetch<T, B> {
    streams: [Stream; 2],
    lines_per_row: usize,
    remaining_lines: usize,
    multiply_adds_per_line: isize,
    /// Those that the GEMMs have done beyond the prefetched lines' share.
    due_multiply_adds: isize,
    body: PhantomData<(T, B)>,
}

impl<T: Real, B: LoopBody<T>> TilePrefetch<T, B> {
    #[inline(always)]
    pub fn new(body: &B, column_count: usize, fma_per_element: usize) -> Self {
        let line_len = ALIGN / size_of::<T>();
        let lines_per_row = column_count.div_ceil(line_len);
        let create_stream = |panel: Panel| Stream {
            address: panel.start.0.addr(),
            line_increment: line_len * panel.dtype.size(),
            row_increment: (panel.row_stride - (lines_per_row * line_len) as isize)
                * panel.dtype.size() as isize,
        };
        Self {
            streams: body.get_inputs().map(|panel| panel.map(create_stream).unwrap_or_default()),
            lines_per_row,
            remaining_lines: lines_per_row,
            multiply_adds_per_line: (line_len * fma_per_element) as isize,
            due_multiply_adds: 0,
            body: PhantomData,
        }
    }
}

impl<T: Real, B: LoopBody<T>> InterleavedOp for &mut TilePrefetch<T, B> {
    type Cursor<S: Simd> = Infallible;
    const COMMON_ROW_STRIDE: usize = B::COMMON_ROW_STRIDE;
    const MAX_DEPTH_BETWEEN_PREFETCHES: usize = 32;

    #[inline(always)]
    fn prefetch(&mut self, multiply_adds: usize) {
        let streams = &mut self.streams[..1 + usize::from(B::WRITES_WEIGHTS)];
        self.due_multiply_adds += multiply_adds as isize;
        while self.due_multiply_adds > 0 {
            self.due_multiply_adds -= self.multiply_adds_per_line;
            for stream in &mut *streams {
                prefetch::<true, u8>(std::ptr::without_provenance(stream.address));
                stream.address = stream.address.wrapping_add(stream.line_increment);
            }
            self.remaining_lines -= 1;
            if self.remaining_lines == 0 {
                std::hint::cold_path();
                self.remaining_lines = self.lines_per_row;
                for stream in &mut *streams {
                    stream.address = stream.address.wrapping_add_signed(stream.row_increment);
                }
            }
        }
    }

    fn count_due_vectors(&self, _: usize) -> usize {
        0
    }

    fn resume<S: Simd>(&self, _: S) -> Option<Infallible> {
        None
    }

    unsafe fn process_vector<S: Simd>(cursor: &mut Infallible) -> bool {
        match *cursor {}
    }

    fn pause<S: Simd>(&mut self, _: Infallible) {}
}
