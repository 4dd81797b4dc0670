//! The state that an executable holds for a call, and the step.
//!
//! A call is a pure function of its operands: XLA may repeat it, drop its results, or run it on several threads.
//! A handle only provides threads and scratch.

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use super::abi::XLA_FFI_DataType_U32;
use super::frame::{Buffers, Frame, take_aliased};
use super::layout::{BUFFERS, Layout, SKIP_HISTORY_OFFSET, STEP_RECORD_OFFSET};
use super::pause::{PauseResults, read_device_index};
use super::spec::{Leaf, Mode, Spec};
use crate::error::Result;
use crate::ffi::codes::NYS_MISMATCH;
use crate::ffi::guard::{Failure, FfiResult};
use crate::ffi::step::{NYS_NUMBERS_PER_GROUP, NYS_WORKSPACE_ALIGNMENT};
use crate::memory::{ALIGN, Address, prefer_huge_pages};
use crate::optimizer::Location;
use crate::{Dtype, HyperparameterTable, Optimizer, RawStepArgs, RawTensors, StepArgs};

/// Shared by all calls with one spec, and freed with the last executable that has one.
pub struct HandlerState {
    spec: Spec,
    layout: Layout,
    /// The number of sum buffers, if the step pauses.
    sum_count: Option<usize>,
    /// Handles that no call is using. There are as many as ever ran at once.
    idle_handles: Mutex<Vec<Handle>>,
}

struct Handle {
    /// A handle serves one stream, since its tables are in use until the work that it enqueued is done.
    location: Location,
    device_index: usize,
    optimizer: Optimizer,
    pointers: Pointers,
}

/// The arrays of [`RawTensors`], kept so that a step allocates nothing.
#[derive(Default)]
struct Pointers {
    weights: Vec<*mut c_void>,
    grads: Vec<*const c_void>,
    deltas: Vec<*mut c_void>,
    state: Vec<*mut c_void>,
    /// The start and the size of each delta.
    spans: Vec<(Address, usize)>,
}

// SAFETY: each call writes the pointers before it dereferences them.
unsafe impl Send for Pointers {}

/// The operand that follows the hyperparameters. On a device only the kernels read it, since the host would
/// have to wait.
#[derive(Clone, Copy)]
#[repr(C)]
struct CheckWords {
    /// Of the layout that the state was created for.
    fingerprint: u32,
    /// Consecutive skipped steps before this one. A state of release 0.1.0 has no other skip history.
    consecutive_skip_count: u32,
}

/// No panic leaves these lists inconsistent.
fn lock<T>(list: &Mutex<T>) -> MutexGuard<'_, T> {
    list.lock().unwrap_or_else(PoisonError::into_inner)
}

impl HandlerState {
    pub fn get_or_create(text: &str) -> Result<Arc<Self>> {
        static STATES: Mutex<BTreeMap<String, Weak<HandlerState>>> = Mutex::new(BTreeMap::new());
        let mut states = lock(&STATES);
        states.retain(|_, state| state.strong_count() > 0);
        if let Some(state) = states.get(text).and_then(Weak::upgrade) {
            return Ok(state);
        }
        let spec = Spec::parse(text)?;
        let mut optimizer = spec.build("cpu", 0)?;
        let layout = Layout::new(&optimizer, &spec)?;
        let sum_count = optimizer.get_paused_step().map(|paused| paused.sums.len());
        let state = Arc::new(Self { spec, layout, sum_count, idle_handles: Mutex::default() });
        states.insert(text.into(), Arc::downgrade(&state));
        Ok(state)
    }

    pub fn step(&self, frame: Frame, location: Location) -> FfiResult {
        let device_index = match self.sum_count {
            Some(sum_count) => read_device_index(&frame.get_buffers()?[0], sum_count, location)?,
            None => 0,
        };
        let mut handle = self.take_handle(location, device_index)?;
        // A panic drops the handle.
        let result = self.step_with_handle(&mut handle, frame);
        lock(&self.idle_handles).push(handle);
        result
    }

    fn take_handle(&self, location: Location, device_index: usize) -> Result<Handle> {
        let mut idle_handles = lock(&self.idle_handles);
        if let Some(index) = idle_handles
            .iter()
            .rposition(|handle| (handle.location, handle.device_index) == (location, device_index))
        {
            return Ok(idle_handles.swap_remove(index));
        }
        drop(idle_handles);
        let optimizer = match location {
            Location::Cpu => self.spec.build("cpu", device_index),
            Location::Cuda { index, .. } => self.spec.build(&format!("cuda:{index}"), device_index),
        }?;
        Ok(Handle { location, device_index, optimizer, pointers: Pointers::default() })
    }

    fn step_with_handle(&self, handle: &mut Handle, frame: Frame) -> FfiResult {
        let [mut operands, mut results] = frame.get_buffers()?;
        let row_count = handle.optimizer.group_count();
        let table = operands.take(XLA_FFI_DataType_U32, 2 * NYS_NUMBERS_PER_GROUP * row_count)?;
        let checks = operands.take(XLA_FFI_DataType_U32, 2)?.cast::<CheckWords>();
        self.collect_pointers(&mut handle.pointers, &mut operands, &mut results)?;
        let clip_norm =
            self.spec.has_clip_norm_operand.then(|| operands.take(XLA_FFI_DataType_U32, 2)).transpose()?;
        let location = handle.location;
        let pause_results = (handle.optimizer.get_paused_step())
            .map(|paused| PauseResults::take(&mut operands, &mut results, paused, location))
            .transpose()?;
        operands.finish()?;
        results.finish()?;

        let is_on_device = location != Location::Cpu;
        // SAFETY: on the CPU the operand's two words are in host memory.
        if !is_on_device && unsafe { (*checks).fingerprint } != self.layout.fingerprint {
            let message = "the state was made for other parameters, or under another rule or rank";
            return Err(Failure(NYS_MISMATCH, message.into()));
        }
        if !is_on_device {
            // The deltas of a step that pauses are operands, which XLA has already written.
            if pause_results.is_none() {
                handle.pointers.advise_huge_pages(&self.spec.leaves);
            }
            if let Some(words) = clip_norm {
                // SAFETY: on the CPU the operand's two words are in host memory.
                handle.optimizer.override_clip_norm(unsafe { words.cast::<f64>().read_unaligned() })?;
            }
        }
        let Pointers { weights, grads, deltas, state, .. } = &handle.pointers;
        let workspace_bytes = handle.optimizer.query_workspace_bytes()?;
        let workspace = (workspace_bytes > 0)
            .then(|| frame.allocate_device_memory(workspace_bytes, NYS_WORKSPACE_ALIGNMENT))
            .transpose()?;
        let tensors =
            RawTensors { weights, grads, deltas: Some(deltas), state: Some(state), ..RawTensors::default() };
        let get_padding = |offset: usize| {
            (self.layout.slots.first())
                .map_or(null_mut(), |slots| state[slots.len() - 1].wrapping_byte_add(offset))
        };
        let raw_args = RawStepArgs {
            hyperparameters: Some(HyperparameterTable {
                data: table,
                row_count,
                dtype: Dtype::F64,
                is_on_device,
            }),
            stream: if let Location::Cuda { stream, .. } = location { stream.cast() } else { null_mut() },
            workspace: workspace.as_ref().map(|memory| (memory.start, workspace_bytes)),
            skip_history: get_padding(SKIP_HISTORY_OFFSET).cast(),
            step_record: Address::from_ptr(get_padding(STEP_RECORD_OFFSET)),
            device_clip_norm: clip_norm
                .filter(|_| is_on_device)
                .map(|words| Address::from_ptr(words))
                .unwrap_or_default(),
            consecutive_skip_count: checks
                .wrapping_byte_add(std::mem::offset_of!(CheckWords, consecutive_skip_count))
                .cast(),
            // Each array has its own range of a result.
            is_state_disjoint: true,
            ..RawStepArgs::default()
        };
        // SAFETY: every buffer has been checked against its parameter.
        unsafe { handle.optimizer.step_raw(tensors, &StepArgs::new(0.0), raw_args) }?;
        if let Some((results, paused)) = pause_results.zip(handle.optimizer.get_paused_step()) {
            results.write(paused, location)?;
        }
        Ok(())
    }

    fn collect_pointers(
        &self,
        pointers: &mut Pointers,
        operands: &mut Buffers,
        results: &mut Buffers,
    ) -> Result<()> {
        let mut buffers = [null_mut(); 3];
        for ((start, (_, dtype)), words) in buffers.iter_mut().zip(BUFFERS).zip(self.layout.words) {
            *start = take_aliased(operands, results, dtype, words)
                .map_err(|cause| cause.with_context("the state"))?;
        }
        pointers.state.clear();
        for (slots, leaf) in self.layout.slots.iter().zip(&self.spec.leaves) {
            for slot in slots {
                pointers.state.push(match slot.offset {
                    Some(offset) => buffers[slot.buffer].wrapping_byte_add(offset),
                    None => take_aliased(operands, results, BUFFERS[slot.buffer].1, slot.word_count)
                        .map_err(|cause| {
                            cause.with_context(format_args!("the state of parameter {:?}", leaf.name))
                        })?,
                });
            }
        }
        pointers.weights.clear();
        pointers.grads.clear();
        pointers.deltas.clear();
        for leaf in &self.spec.leaves {
            let [gradient, weights, delta] = take_tensors(leaf, self.sum_count.is_some(), operands, results)
                .map_err(|cause| cause.with_context(format_args!("parameter {:?}", leaf.name)))?;
            pointers.grads.push(gradient);
            pointers.weights.push(weights);
            pointers.deltas.push(delta);
        }
        Ok(())
    }
}

impl Pointers {
    /// XLA often maps new memory for the deltas on every call, and with small pages the faults take longer than
    /// the step. Adjacent spans are merged, since few are large enough alone.
    fn advise_huge_pages(&mut self, leaves: &[Leaf]) {
        let deltas = self.deltas.iter().zip(leaves).filter(|(delta, _)| !delta.is_null());
        self.spans.clear();
        self.spans.extend(deltas.map(|(&delta, leaf)| (Address::from_ptr(delta), leaf.bytes())));
        self.spans.sort_unstable_by_key(|(start, _)| start.0);
        for run in self.spans.chunk_by(|(start, bytes), (next, _)| next.0 < start.add(bytes + ALIGN).0) {
            let (first, _) = run[0];
            let (last, bytes) = run[run.len() - 1];
            prefer_huge_pages(first, last.0.addr() - first.0.addr() + bytes);
        }
    }
}

/// A parameter's gradient, weights and delta. In a step that pauses, the delta is an operand too.
fn take_tensors(
    leaf: &Leaf,
    has_pauses: bool,
    operands: &mut Buffers,
    results: &mut Buffers,
) -> Result<[*mut c_void; 3]> {
    if leaf.mode == Mode::Idle {
        return Ok([null_mut(); 3]);
    }
    let dtype = leaf.dtype.to_xla();
    let len = leaf.elements();
    let gradient = operands.take(leaf.grad_dtype.to_xla(), len)?;
    // An empty array may have no address, but a null gradient would mean that there is none.
    let gradient = if len == 0 { Address::DANGLING.cast() } else { gradient };
    if leaf.mode == Mode::InPlace {
        return Ok([gradient, take_aliased(operands, results, dtype, len)?, null_mut()]);
    }
    let weights = if leaf.mode == Mode::Delta { operands.take(dtype, len)? } else { null_mut() };
    let delta =
        if has_pauses { take_aliased(operands, results, dtype, len) } else { results.take(dtype, len) }?;
    Ok([gradient, weights, delta])
}
