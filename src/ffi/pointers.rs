//! Converts the caller's pointers into references, or into errors that name the argument.

use std::ffi::{CStr, OsStr, c_char};

use crate::error::{Result, ensure, error};

/// No struct of this API will grow past this, so a larger size is uninitialised memory.
const MAX_STRUCT_BYTES: usize = 4096;

pub fn check_pointer<T>(pointer: *const T, name: &str) -> Result<()> {
    ensure!(!pointer.is_null(), InvalidArgument, "{name} is a null pointer");
    ensure!(pointer.is_aligned(), InvalidArgument, "{name} is not aligned to {} bytes", align_of::<T>());
    Ok(())
}

/// # Safety
/// The pointers must satisfy the API's contract.
pub unsafe fn read_reference<'a, T>(pointer: *const T, name: &str) -> Result<&'a T> {
    check_pointer(pointer, name)?;
    // SAFETY: the API's contract.
    Ok(unsafe { &*pointer })
}

/// An empty array may be null.
///
/// # Safety
/// The pointers must satisfy the API's contract.
pub unsafe fn read_array<'a, T>(pointer: *const T, len: usize, name: &str) -> Result<&'a [T]> {
    if len == 0 {
        return Ok(&[]);
    }
    check_pointer(pointer, name)?;
    ensure!(len <= isize::MAX as usize / size_of::<T>(), InvalidArgument, "{name} cannot have {len} entries");
    // SAFETY: the API's contract.
    Ok(unsafe { std::slice::from_raw_parts(pointer, len) })
}

/// An array to write, of a length that is known to be valid.
///
/// # Safety
/// The pointers must satisfy the API's contract.
pub unsafe fn borrow_array_mut<'a, T>(pointer: *mut T, len: usize, name: &str) -> Result<&'a mut [T]> {
    check_pointer(pointer, name)?;
    // SAFETY: the API's contract.
    Ok(unsafe { std::slice::from_raw_parts_mut(pointer, len) })
}

/// `None` for a null pointer.
///
/// # Safety
/// The pointers must satisfy the API's contract.
pub unsafe fn read_optional_array<'a, T>(
    pointer: *const T,
    len: usize,
    name: &str,
) -> Result<Option<&'a [T]>> {
    // SAFETY: the API's contract.
    (!pointer.is_null()).then(|| unsafe { read_array(pointer, len, name) }).transpose()
}

/// # Safety
/// The pointers must satisfy the API's contract.
pub unsafe fn read_c_string<'a>(pointer: *const c_char, name: &str) -> Result<&'a [u8]> {
    check_pointer(pointer, name)?;
    // SAFETY: the API's contract.
    Ok(unsafe { CStr::from_ptr(pointer) }.to_bytes())
}

/// A path is any bytes on Unix, and UTF-8 on Windows.
///
/// # Safety
/// The pointers must satisfy the API's contract.
pub unsafe fn read_path<'a>(pointer: *const c_char) -> Result<&'a OsStr> {
    // SAFETY: the API's contract.
    let bytes = unsafe { read_c_string(pointer, "path") }?;
    cfg_select! {
        unix => Ok(std::os::unix::ffi::OsStrExt::from_bytes(bytes)),
        _ => decode_utf8(bytes, "path").map(OsStr::new),
    }
}

fn decode_utf8<'a>(bytes: &'a [u8], name: &str) -> Result<&'a str> {
    str::from_utf8(bytes).map_err(|cause| error!(InvalidArgument, "{name} is not UTF-8: {cause}"))
}

/// A null pointer is the empty string.
///
/// # Safety
/// The pointers must satisfy the API's contract.
pub unsafe fn read_text<'a>(pointer: *const c_char, name: &str) -> Result<&'a str> {
    if pointer.is_null() {
        return Ok("");
    }
    // SAFETY: the API's contract.
    decode_utf8(unsafe { read_c_string(pointer, name) }?, name)
}

pub fn to_usize(number: impl Into<i64>, name: &str) -> Result<usize> {
    let number = number.into();
    usize::try_from(number).map_err(|_| error!(InvalidArgument, "{name} is negative: {number}"))
}

/// `text`, truncated to fit and NUL-terminated.
pub fn to_c_string<const N: usize>(text: &str) -> [c_char; N] {
    let len = text.floor_char_boundary(N - 1);
    let mut array = [0; N];
    array[..len].copy_from_slice(bytemuck::cast_slice(&text.as_bytes()[..len]));
    array
}

/// A struct that begins with its size as the caller compiled it, and only ever grows.
///
/// # Safety
/// It must start with a `u64`, have no padding, and be valid when all zero.
pub unsafe trait VersionedStruct: Sized {
    /// The macro that initialises it.
    const INIT: &str;
}

/// The size that the caller recorded.
///
/// # Safety
/// The pointers must satisfy the API's contract.
pub unsafe fn read_struct_size<T: VersionedStruct>(pointer: *const T, name: &str) -> Result<usize> {
    check_pointer(pointer, name)?;
    // SAFETY: the API's contract.
    let size = unsafe { *pointer.cast::<u64>() };
    ensure!(
        (8..=MAX_STRUCT_BYTES as u64).contains(&size) && size.is_multiple_of(8),
        InvalidArgument,
        "the size field of {name} is {size}; initialise it with {}",
        T::INIT
    );
    Ok(size as usize)
}

/// Fields that the caller's version lacks are zero. Fields that this version lacks must be.
///
/// # Safety
/// The pointers must satisfy the API's contract.
pub unsafe fn read_struct<T: VersionedStruct>(pointer: *const T, name: &str) -> Result<T> {
    // SAFETY: the caller's struct has `size` bytes, and the trait allows any prefix followed by zeros.
    unsafe {
        let size = read_struct_size(pointer, name)?;
        let (known, newer) =
            std::slice::from_raw_parts(pointer.cast::<u8>(), size).split_at(size.min(size_of::<T>()));
        ensure!(
            newer.iter().all(|&byte| byte == 0),
            Unsupported,
            "{name} sets a field that only a newer library has"
        );
        let mut value = std::mem::MaybeUninit::<T>::zeroed();
        value.as_mut_ptr().cast::<u8>().copy_from_nonoverlapping(known.as_ptr(), known.len());
        Ok(value.assume_init())
    }
}

/// Fills a struct of `size` bytes, which [`read_struct_size`] has checked, and records that size in it.
///
/// # Safety
/// The pointers must satisfy the API's contract.
pub unsafe fn write_struct<T: VersionedStruct>(pointer: *mut T, size: usize, value: &T) {
    // SAFETY: the caller's struct has `size` bytes.
    unsafe {
        pointer.cast::<u8>().write_bytes(0, size);
        pointer
            .cast::<u8>()
            .copy_from_nonoverlapping(std::ptr::from_ref(value).cast(), size.min(size_of::<T>()));
        *pointer.cast::<u64>() = size as u64;
    }
}

/// Stores a result, unless the caller passed NULL for it.
///
/// # Safety
/// The pointers must satisfy the API's contract.
pub unsafe fn store_result<T>(pointer: *mut T, value: T) {
    if !pointer.is_null() {
        // SAFETY: the API's contract.
        unsafe { pointer.write_unaligned(value) };
    }
}

/// Reports that `len` bytes are needed. Returns the buffer, or `None` if the caller only queries the size.
///
/// # Safety
/// The pointers must satisfy the API's contract.
pub unsafe fn borrow_output_buffer<'a>(
    buffer: *mut u8,
    capacity: u64,
    needed: *mut u64,
    len: usize,
) -> Result<Option<&'a mut [u8]>> {
    // SAFETY: the API's contract.
    unsafe {
        store_result(needed, len as u64);
        if buffer.is_null() && capacity == 0 && !needed.is_null() {
            return Ok(None);
        }
        check_pointer(buffer, "buffer")?;
        ensure!(
            len as u64 <= capacity,
            InvalidArgument,
            "the buffer's capacity is {capacity} bytes, but {len} are needed"
        );
        buffer.write_bytes(0, len);
        Ok(Some(std::slice::from_raw_parts_mut(buffer, len)))
    }
}

/// Writes `text` and a NUL to a buffer, as for [`borrow_output_buffer`].
///
/// # Safety
/// The pointers must satisfy the API's contract.
pub unsafe fn write_text(text: &str, buffer: *mut c_char, capacity: u64, needed: *mut u64) -> Result<()> {
    // SAFETY: the API's contract.
    let output = unsafe { borrow_output_buffer(buffer.cast(), capacity, needed, text.len() + 1) }?;
    if let Some(destination) = output {
        destination[..text.len()].copy_from_slice(text.as_bytes());
    }
    Ok(())
}
