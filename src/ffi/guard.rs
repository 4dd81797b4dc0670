//! Converts errors and panics into statuses, and lets one caller at a time use a handle.

use std::cell::Cell;
use std::ffi::c_char;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Mutex, Once, TryLockError};

use super::codes::{NYS_BUSY, NYS_OK, NYS_PANIC, encode_status, nys_status};
use super::pointers::{check_pointer, read_reference, to_c_string};
use crate::error::format_message;
use crate::memory::ensure_headroom;
use crate::parallel::THREAD_PREFIX;
use crate::{Error, Optimizer};

/// A status and its explanation. Every call that takes one fills it, unless it is given NULL.
/// This struct never grows.
#[repr(C)]
pub struct nys_error {
    /// What the call returned.
    pub status: nys_status,
    /// The cause, in UTF-8 and NUL-terminated. Empty on success.
    pub message: [c_char; 1020],
}

/// An optimizer. Handles are independent of each other, and one may move between threads.
pub struct nys_optimizer(pub(super) Mutex<Optimizer>);

/// Any status except `NYS_OK`.
pub(super) struct Failure(pub nys_status, pub String);

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self(encode_status(error.kind()), error.into_message())
    }
}

pub(super) type FfiResult = Result<(), Failure>;

thread_local! {
    static IN_CALL: Cell<bool> = const { Cell::new(false) };
}

/// The library prints nothing, and Rust's default hook would. Panics elsewhere in a Rust caller still reach it.
fn install_panic_hook() -> FfiResult {
    static HOOK: Once = Once::new();
    if !HOOK.is_completed() {
        ensure_headroom(0, "the panic hook")?;
    }
    HOOK.call_once(|| {
        let previous = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |info| {
            if !IN_CALL.get()
                && !std::thread::current().name().is_some_and(|name| name.starts_with(THREAD_PREFIX))
            {
                previous(info);
            }
        }));
    });
    Ok(())
}

/// Runs the body of a C function.
///
/// # Safety
/// The pointers must satisfy the API's contract.
pub(super) unsafe fn run_guarded(err: *mut nys_error, body: impl FnOnce() -> FfiResult) -> nys_status {
    let is_nested = IN_CALL.replace(true);
    let result = catch_unwind(AssertUnwindSafe(|| {
        install_panic_hook()?;
        body()
    }));
    IN_CALL.set(is_nested);
    let result = result.unwrap_or_else(|panic| {
        let cause =
            panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
        Err(Failure(NYS_PANIC, format!("internal error: {}", cause.unwrap_or("unknown cause"))))
    });
    let (status, message) =
        result.as_ref().map_or_else(|Failure(status, message)| (*status, &**message), |()| (NYS_OK, ""));
    if !err.is_null() {
        // SAFETY: the API's contract.
        unsafe { err.write_unaligned(nys_error { status, message: to_c_string(message) }) };
    }
    status
}

/// An opaque type of the API: a value that one caller at a time may use.
pub(super) trait Handle {
    type Inner;
    /// Its name in error messages.
    const NAME: &str;

    fn new(inner: Mutex<Self::Inner>) -> Self;
    fn inner(&self) -> &Mutex<Self::Inner>;
}

impl Handle for nys_optimizer {
    type Inner = Optimizer;
    const NAME: &str = "optimizer";

    fn new(inner: Mutex<Optimizer>) -> Self {
        Self(inner)
    }

    fn inner(&self) -> &Mutex<Optimizer> {
        &self.0
    }
}

/// Writes a new handle to `destination`, or NULL if `construct` fails.
///
/// # Safety
/// The pointers must satisfy the API's contract.
pub(super) unsafe fn create_handle<H: Handle>(
    destination: *mut *mut H,
    err: *mut nys_error,
    construct: impl FnOnce() -> crate::Result<H::Inner>,
) -> nys_status {
    // SAFETY: the API's contract.
    unsafe {
        run_guarded(err, || {
            check_pointer(
                destination,
                &format_message(format_args!("the output pointer for the {}", H::NAME)),
            )?;
            *destination = std::ptr::null_mut();
            ensure_headroom(0, format_args!("the {}", H::NAME))?;
            *destination = Box::into_raw(Box::new(H::new(Mutex::new(construct()?))));
            Ok(())
        })
    }
}

/// # Safety
/// The pointers must satisfy the API's contract.
pub(super) unsafe fn destroy_handle<H: Handle>(handle: *mut H) -> nys_status {
    // SAFETY: the API's contract. A handle comes from `Box::into_raw`.
    unsafe {
        run_guarded(std::ptr::null_mut(), || {
            if !handle.is_null() {
                if let Err(TryLockError::WouldBlock) = read_reference(handle, H::NAME)?.inner().try_lock() {
                    return Err(Failure(NYS_BUSY, String::new()));
                }
                drop(Box::from_raw(handle));
            }
            Ok(())
        })
    }
}

/// Runs the body of a C function that takes a handle, if there is memory for its small allocations.
///
/// # Safety
/// The pointers must satisfy the API's contract.
pub(super) unsafe fn with_handle<H: Handle>(
    handle: *const H,
    err: *mut nys_error,
    body: impl FnOnce(&mut H::Inner) -> FfiResult,
) -> nys_status {
    // SAFETY: the caller's contract.
    unsafe {
        with_locked_handle(handle, err, |inner| {
            ensure_headroom(0, "the call's temporary data")?;
            body(inner)
        })
    }
}

/// Like [`with_handle`], for the calls of a step, which must not allocate. A panic in `body` poisons the handle.
///
/// # Safety
/// The pointers must satisfy the API's contract.
pub(super) unsafe fn with_locked_handle<H: Handle>(
    handle: *const H,
    err: *mut nys_error,
    body: impl FnOnce(&mut H::Inner) -> FfiResult,
) -> nys_status {
    // SAFETY: the API's contract.
    unsafe {
        run_guarded(err, || match read_reference(handle, H::NAME)?.inner().try_lock() {
            Ok(mut inner) => body(&mut inner),
            Err(TryLockError::WouldBlock) => {
                Err(Failure(NYS_BUSY, format_message(format_args!("another call is using this {}", H::NAME))))
            }
            Err(TryLockError::Poisoned(_)) => Err(Failure(
                NYS_PANIC,
                format!("an earlier internal error poisoned this {}; destroy it", H::NAME),
            )),
        })
    }
}

/// # Safety
/// The pointers must satisfy the API's contract.
pub(super) unsafe fn with_optimizer(
    optimizer: *const nys_optimizer,
    err: *mut nys_error,
    body: impl FnOnce(&mut Optimizer) -> FfiResult,
) -> nys_status {
    // SAFETY: the caller's contract.
    unsafe { with_handle(optimizer, err, body) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn panic_returns_status_and_poisons_only_its_handle() {
        let new_handle = || nys_optimizer(Mutex::new(Optimizer::new("").unwrap()));
        let poisoned = new_handle();
        let other = new_handle();
        let call = |handle, body: fn(&mut Optimizer) -> FfiResult| {
            let mut err = nys_error { status: NYS_OK, message: [1; _] };
            // SAFETY: both pointers are to live values, and the call ends the message with a NUL.
            unsafe {
                assert_eq!(with_optimizer(handle, &mut err, body), err.status);
                (err.status, std::ffi::CStr::from_ptr(err.message.as_ptr()).to_string_lossy().into_owned())
            }
        };
        assert_eq!(
            call(&poisoned, |_| panic!("{} went wrong", 1)),
            (NYS_PANIC, "internal error: 1 went wrong".into())
        );
        assert!(matches!(call(&poisoned, |_| Ok(())), (NYS_PANIC, message) if message.contains("poisoned")));
        assert_eq!(call(&other, |_| Ok(())), (NYS_OK, String::new()));
    }
}
