//! Packs and unpacks [`Codes`]. The loops are plain, so that they vectorize for the caller's instruction set.

use std::ops::Range;

use crate::backend::cpu::context::MatrixContext;
use crate::backend::cpu::task::CHUNK_LEN;
use crate::ir::{Codes, Side};
use crate::linalg::simd::Real;
use crate::random::{mix_key, sample_uniform};

/// The codes of up to [`CHUNK_LEN`] consecutive weights of one row.
pub struct CodeRow<'a> {
    bytes: &'a mut [u8],
    bit_count: usize,
    context: &'a MatrixContext<'a>,
    /// The index of the first weight in the unsharded matrix.
    first_index: u32,
}

impl<'a> CodeRow<'a> {
    /// # Safety
    /// The weights must exist and start at an even column, and no other task may access their codes.
    #[inline(always)]
    pub unsafe fn new(context: &'a MatrixContext, codes: Codes, row: usize, columns: &Range<usize>) -> Self {
        let Codes { words, bit_count } = codes;
        let shape = context.program.matrix_shape;
        let offset = row * words.row_stride * size_of::<i64>() + columns.start * bit_count / 8;
        let start = context.get_address(&words).add(offset);
        // SAFETY: the verifier checked that each row of `words` holds the codes of all the columns.
        let bytes =
            unsafe { std::slice::from_raw_parts_mut(start.0, (columns.len() * bit_count).div_ceil(8)) };
        let [row_split, column_split] = Side::BOTH.map(|side| shape.get_split(side));
        let first_index =
            ((row_split.offset + row) * column_split.global_len + column_split.offset + columns.start) as u32;
        Self { bytes, bit_count, context, first_index }
    }

    /// The dither by column. It depends neither on the seed nor on the name, which may change when a state is loaded.
    #[inline(always)]
    fn make_dither(&self, step_number: u64) -> impl Fn(usize) -> f32 + use<> {
        let key = mix_key(mix_key(0, self.context.get_global_index()), step_number);
        let first_index = self.first_index;
        #[inline(always)]
        move |column| sample_uniform(key, first_index.wrapping_add(column as u32))
    }

    #[inline(always)]
    pub fn decode<T: Real>(&self, results: &mut [T]) {
        let mut unpacked = [0; CHUNK_LEN];
        let codes = if self.bit_count == 4 {
            for (pair, byte) in unpacked.as_chunks_mut().0.iter_mut().zip(&*self.bytes) {
                *pair = [byte & 15, byte >> 4];
            }
            &unpacked
        } else {
            &*self.bytes
        };
        let offset = 1.0 - (1 << (self.bit_count - 1)) as f32;
        let get_dither = self.make_dither(self.context.step_number - 1);
        for (column, (result, &code)) in results.iter_mut().zip(codes).enumerate() {
            *result = T::from_f32(f32::from(code) + offset - get_dither(column));
        }
    }

    #[inline(always)]
    pub fn encode<T: Real>(&mut self, elements: &[T]) {
        let mut codes = [0; CHUNK_LEN];
        let offset = (1 << (self.bit_count - 1)) as f32 - 0.5;
        let max_code = ((1 << self.bit_count) - 1) as f32;
        let get_dither = self.make_dither(self.context.step_number);
        for (column, (code, element)) in codes.iter_mut().zip(elements).enumerate() {
            let level = element.as_f64() as f32 + (offset + get_dither(column));
            let level = if level > 0.0 { level.min(max_code) } else { 0.0 };
            // SAFETY: `level` is between 0 and 255. A saturating conversion would not be vectorized.
            *code = unsafe { level.to_int_unchecked::<i32>() } as u8;
        }
        if self.bit_count == 4 {
            for (byte, [low, high]) in self.bytes.iter_mut().zip(codes.as_chunks().0) {
                *byte = low | high << 4;
            }
        } else {
            self.bytes.copy_from_slice(&codes[..elements.len()]);
        }
    }
}
