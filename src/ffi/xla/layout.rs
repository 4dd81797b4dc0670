//! The offset of each state array in the few buffers that JAX holds.
//!
//! JAX spends microseconds on every buffer of a call, and CLEAN has sixteen arrays for each matrix. So all the
//! arrays of one type share a buffer. A sharded state packs only those that are the same on every device of any mesh.

use serde_json::{Value, json};
use xxhash_rust::xxh3::{Xxh3, xxh3_64};

use super::abi::{XLA_FFI_DataType_F32, XLA_FFI_DataType_U32};
use super::pause::describe_buffers;
use super::spec::Spec;
use crate::error::Result;
use crate::memory::{ALIGN, LayoutBuilder};
use crate::optimizer::{PARAM_RECORD_OFFSET, ParamRecord, SKIP_HISTORY_WORDS, StepRecord};
use crate::plan::ParamPlan;
use crate::{Dtype, Optimizer, ParamReport, StateArray};

/// The buffers, by what they hold and by XLA's type for it. JAX narrows 64-bit numbers unless it is told not
/// to, so those are passed as pairs of words.
pub const BUFFERS: [(Dtype, i32); 3] = [
    (Dtype::F32, XLA_FFI_DataType_F32),
    (Dtype::F64, XLA_FFI_DataType_U32),
    (Dtype::I64, XLA_FFI_DataType_U32),
];
/// The size of an element of any of them.
pub const WORD_BYTES: usize = 4;
/// Codes have at least 4 bits.
const MAX_CODES_PER_WORD: usize = 16;

/// The state's skip history is this many bytes after the start of the first parameter's counts, in their padding.
pub const SKIP_HISTORY_OFFSET: usize = size_of::<[i64; 2]>();
const _: () = assert!(SKIP_HISTORY_OFFSET + size_of::<[u64; SKIP_HISTORY_WORDS]>() <= PARAM_RECORD_OFFSET);
/// Likewise for the statistics of the last step, which follow those of the first parameter.
pub const STEP_RECORD_OFFSET: usize = PARAM_RECORD_OFFSET + size_of::<ParamRecord>();
const _: () = assert!(STEP_RECORD_OFFSET + size_of::<StepRecord>() <= ALIGN);

/// The location of one state array.
#[derive(Clone, Copy)]
pub struct Slot {
    /// Index in [`BUFFERS`].
    pub buffer: usize,
    /// In bytes. `None` if the array is an operand of its own, of that buffer's type.
    pub offset: Option<usize>,
    pub word_count: usize,
}

pub struct Layout {
    /// For each parameter, the slot of each of its state arrays.
    pub slots: Vec<Vec<Slot>>,
    /// The length of each buffer. None is 0, since Orbax cannot save an empty array.
    pub words: [usize; 3],
    /// Distinguishes layouts of the same size. Saved states hold it, so its computation cannot change.
    pub fingerprint: u32,
}

impl Layout {
    pub fn new(optimizer: &Optimizer, spec: &Spec) -> Result<Self> {
        let mut builders = [LayoutBuilder::default(); 3];
        let mut hash = Xxh3::new();
        let mut slots = Vec::new();
        for (id, param) in optimizer.try_report()?.params.iter().enumerate() {
            let key = xxh3_64(param.name.as_bytes());
            hash.update(format!("{key} {:?} {}\n", param.shape, param.rule).as_bytes());
            let planned = optimizer.get_param(id)?;
            let param_slots = planned.state.iter().enumerate().map(|(index, array)| {
                hash.update(format!("{} {} {:?}\n", array.name, array.dtype, array.shape).as_bytes());
                let buffer = BUFFERS.iter().position(|&(dtype, _)| dtype == array.dtype);
                let buffer = buffer.expect("state is f32, f64 or i64");
                let is_counts = index + 1 == planned.state.len();
                let is_separate = spec.has_sharded_state && !is_counts && can_be_sharded(planned, array);
                let offset = (!is_separate).then(|| builders[buffer].reserve(array.bytes()));
                Slot { buffer, offset, word_count: array.bytes() / WORD_BYTES }
            });
            slots.push(param_slots.collect());
        }
        let [f32_words, f64_words, i64_words] = builders.map(|builder| (builder.bytes / WORD_BYTES).max(2));
        let words = [f32_words, f64_words, i64_words + usize::from(spec.padding_words)];
        Ok(Self { slots, words, fingerprint: hash.digest() as u32 })
    }

    /// The JSON from which the binding creates a state, reads one, and calls the handlers.
    pub fn describe(&self, optimizer: &mut Optimizer, spec: &Spec) -> Result<Value> {
        let workspace_bytes =
            spec.mesh.as_ref().map(|mesh| optimizer.count_pause_bytes(mesh.get_device())).transpose()?;
        let pause = optimizer
            .get_paused_step()
            .zip(workspace_bytes)
            .map(|(paused, bytes)| describe_buffers(paused, bytes));
        let describe_param = |(id, slots): (usize, &Vec<Slot>)| -> Result<Vec<_>> {
            let arrays = optimizer.state_arrays(id)?.iter().zip(slots);
            Ok(arrays
                .map(|(array, slot)| {
                    let StateArray {
                        name,
                        shape,
                        strides,
                        split_axis,
                        column_split_axis,
                        has_state_range,
                        ..
                    } = array;
                    json!([
                        name,
                        slot.buffer,
                        slot.offset,
                        shape,
                        strides,
                        split_axis,
                        column_split_axis,
                        has_state_range
                    ])
                })
                .collect())
        };
        let report = optimizer.try_report()?;
        let describe_rule =
            |param: &ParamReport| json!([param.rule.name(), param.ranks, param.captured.is_some()]);
        Ok(json!({
            "words": self.words,
            "fingerprint": self.fingerprint,
            "numbers": optimizer.list_hyperparameters(1.0, 1.0).map(|values| values.row()).collect::<Vec<_>>(),
            "arrays": self.slots.iter().enumerate().map(describe_param).collect::<Result<Vec<_>>>()?,
            "sides": (0..self.slots.len()).map(|id| optimizer.get_param(id).map(describe_sides)).collect::<Result<Vec<_>>>()?,
            "pause": pause,
            "table": report.to_string(),
            "rules": report.params.iter().map(describe_rule).collect::<Vec<_>>(),
            "param_record_word": PARAM_RECORD_OFFSET / WORD_BYTES,
            "step_record_word": STEP_RECORD_OFFSET / WORD_BYTES,
        }))
    }
}

/// Whether some mesh would divide `array`. The result is the same for a parameter and for each of its shards.
fn can_be_sharded(planned: &ParamPlan, array: &StateArray) -> bool {
    let [_, row_count, column_count] = planned.param.get_global_matrices();
    let may_follow_side = array.split_axis.or(array.column_split_axis).is_some()
        || array.shape.iter().any(|len| [row_count, column_count].contains(len));
    array.elements() > 0 && (planned.param.batch_dims > 0 || may_follow_side)
}

/// The ends of a parameter's stack axes and row axes, and for each axis the number that a shard's length must be a
/// multiple of, or 0 if the axis cannot be divided.
fn describe_sides(planned: &ParamPlan) -> Value {
    let sides = planned.param.split(&planned.param.shape);
    // A shard's packed codes are a slice of the whole matrix's if its rows end at the end of a word.
    let has_codes = planned.state.iter().rev().skip(1).any(|array| array.dtype == Dtype::I64);
    let side_multiples = [1, 1, if has_codes { MAX_CODES_PER_WORD } else { 1 }];
    let multiples = sides.iter().zip(side_multiples).enumerate().flat_map(|(side, (lens, side_multiple))| {
        // A matrix rule needs consecutive matrices, rows and columns, so only a side's slowest axis can be divided.
        let slowest_axis =
            lens.iter().position(|&len| len > 1).filter(|_| side == 0 || planned.rule.supports_shards());
        (0..lens.len()).map(move |axis| {
            let inner_len: usize = lens[axis + 1..].iter().product();
            let is_divisible =
                planned.elements() > 0 && (planned.rule.is_elementwise() || slowest_axis == Some(axis));
            (1..=side_multiple)
                .find(|len| is_divisible && (len * inner_len).is_multiple_of(side_multiple))
                .unwrap_or(0)
        })
    });
    json!({
        "ends": [sides[0].len(), sides[0].len() + sides[1].len()],
        "multiples": multiples.collect::<Vec<_>>(),
        "is_elementwise": planned.rule.is_elementwise(),
    })
}
