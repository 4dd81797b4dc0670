//! The handlers that XLA calls for `nystep.jax`.
//!
//! A call's one attribute is `spec`, which describes the optimizer. Its operands are the table of hyperparameters, two
//! words to check, the state's three buffers, each parameter's gradient and weights, and any traced `clip_norm`.
//! Its results are the state's buffers, in place, and each parameter's weights or delta. A sharded state's
//! separate arrays follow its buffers in both lists, and [`pause`] describes the operands of a sharded step.

/// cbindgen:ignore
mod abi;
/// cbindgen:ignore
mod frame;
/// cbindgen:ignore
mod handler;
/// cbindgen:ignore
mod layout;
/// cbindgen:ignore
mod mesh;
/// cbindgen:ignore
mod pause;
/// cbindgen:ignore
mod spec;

use std::ffi::{c_char, c_void};
use std::ptr::null_mut;
use std::sync::{Arc, OnceLock};

use super::codes::{NYS_OK, nys_status};
use super::guard::{FfiResult, nys_error, run_guarded};
use super::pointers::{read_text, write_text};
use crate::error::{Result, error};
use crate::memory::Address;
use crate::optimizer::Location;
use frame::Frame;
use handler::HandlerState;
use layout::Layout;
use spec::Spec;

/// An XLA FFI handler that takes a step on the CPU, for the Python package's JAX binding. Register it for the
/// stages "instantiate" and "execute". It takes an `XLA_FFI_CallFrame` and returns an `XLA_FFI_Error` or NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nys_xla_cpu(call_frame: *mut c_void) -> *mut c_void {
    static CPU: Platform = Platform::new("nystep_cpu_site", |_| Ok(Location::Cpu));
    // SAFETY: XLA is the caller.
    CPU.handle_call(unsafe { Frame::new(call_frame) })
}

/// Like `nys_xla_cpu`, on XLA's CUDA device and stream.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nys_xla_cuda(call_frame: *mut c_void) -> *mut c_void {
    static CUDA: Platform = Platform::new("nystep_cuda_site", |frame| {
        let ordinal = frame.get_device_ordinal()?;
        Ok(Location::Cuda {
            index: ordinal.try_into().map_err(|_| error!(InvalidArgument, "there is no GPU {ordinal}"))?,
            stream: Address::from_ptr(frame.get_stream()?),
        })
    });
    // SAFETY: XLA is the caller.
    CUDA.handle_call(unsafe { Frame::new(call_frame) })
}

/// Checks the `spec` attribute of a call to those handlers, and writes as JSON how they lay out its state.
/// The buffer is as for `nys_describe`. Both texts are private to the binding, and may change with it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nys_xla_layout(
    spec: *const c_char,
    buffer: *mut c_char,
    capacity: u64,
    needed: *mut u64,
    err: *mut nys_error,
) -> nys_status {
    // SAFETY: the API's contract.
    unsafe {
        run_guarded(err, || {
            let spec = Spec::parse(read_text(spec, "spec")?)?;
            let mut optimizer = spec.build("cpu", 0)?;
            let json = Layout::new(&optimizer, &spec)?.describe(&mut optimizer, &spec)?.to_string();
            Ok(write_text(&json, buffer, capacity, needed)?)
        })
    }
}

/// A device's plugin has a copy of XLA of its own, so each platform registers its state's type for itself.
struct Platform {
    state_name: &'static str,
    state_type: OnceLock<Result<i64>>,
    get_location: fn(Frame) -> Result<Location>,
}

impl Platform {
    const fn new(state_name: &'static str, get_location: fn(Frame) -> Result<Location>) -> Self {
        Self { state_name, state_type: OnceLock::new(), get_location }
    }

    fn handle_call(&self, frame: Frame) -> *mut c_void {
        let mut err = nys_error { status: NYS_OK, message: [0; _] };
        // SAFETY: `err` is live.
        match unsafe { run_guarded(&mut err, || self.dispatch_call(frame)) } {
            NYS_OK => null_mut(),
            _ => frame.create_error(&err),
        }
    }

    fn dispatch_call(&self, frame: Frame) -> FfiResult {
        frame.check_version()?;
        let type_id =
            self.state_type.get_or_init(|| frame.register_state(self.state_name, release_state)).clone()?;
        if frame.write_metadata(type_id) {
            return Ok(());
        }
        match frame.stage() {
            abi::XLA_FFI_ExecutionStage_INSTANTIATE => {
                // A box, so that each call's state has an address of its own.
                let state =
                    Box::into_raw(Box::new(HandlerState::get_or_create(frame.get_attribute("spec")?)?))
                        .cast();
                // SAFETY: XLA has not taken the box if it fails.
                Ok(frame.set_state(type_id, state).inspect_err(|_| unsafe { release_state(state) })?)
            }
            abi::XLA_FFI_ExecutionStage_EXECUTE => {
                // SAFETY: state of this type is such a box, which lives as long as the running executable.
                let state = unsafe { &*frame.get_state(type_id)?.cast::<Arc<HandlerState>>() };
                state.step(frame, (self.get_location)(frame)?)
            }
            _ => Ok(()),
        }
    }
}

/// Called by XLA when it frees an executable.
///
/// # Safety
/// `state` must be the box that the instantiate stage created, and must not be used again.
unsafe extern "C" fn release_state(state: *mut c_void) {
    // SAFETY: the pointer is from `Box::into_raw`, and is released once.
    unsafe {
        run_guarded(null_mut(), || {
            drop(Box::from_raw(state.cast::<Arc<HandlerState>>()));
            Ok(())
        });
    }
}
