//! Eigenpairs of a matrix that is never stored in full.

use std::ffi::{c_char, c_void};
use std::sync::Mutex;

use super::codes::nys_status;
use super::eigen::nys_eigenpairs;
use super::guard::{Handle, create_handle, destroy_handle, nys_error, with_handle};
use super::matrix::{nys_matrix, read_matrix};
use super::pointers::{
    borrow_output_buffer, check_pointer, read_array, read_path, read_struct, read_text, store_result,
    to_usize,
};
use crate::Dtype;
use crate::eigen::Stream;

/// The k leading eigenpairs of a matrix that arrives as samples or as tiles, in memory that grows with n k.
/// The first push decides which of the two a stream takes.
pub struct nys_stream(Mutex<Stream>);

impl Handle for nys_stream {
    type Inner = Stream;
    const NAME: &str = "stream";

    fn new(inner: Mutex<Stream>) -> Self {
        Self(inner)
    }

    fn inner(&self) -> &Mutex<Stream> {
        &self.0
    }
}

/// Creates a stream for k eigenpairs of an n × n matrix. On failure `*stream` is NULL.
///
/// `options` may set `threads` and `seed`, for samples `center`, and for tiles `which` (largest, smallest).
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nys_stream_create(
    n: i64,
    k: i64,
    options: *const c_char,
    stream: *mut *mut nys_stream,
    err: *mut nys_error,
) -> nys_status {
    // SAFETY: the API's contract.
    unsafe {
        create_handle(stream, err, || {
            Stream::new(to_usize(n, "n")?, to_usize(k, "k")?, read_text(options, "options")?)
        })
    }
}

/// Frees a stream. NULL is allowed. Returns `NYS_BUSY`, and frees nothing, if another call is using it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nys_stream_destroy(stream: *mut nys_stream) -> nys_status {
    // SAFETY: the API's contract.
    unsafe { destroy_handle(stream) }
}

/// Adds samples: the rows of a dense or sparse matrix of n columns. The stream's matrix is the mean of x x'
/// over all samples x, or with `center=on` their covariance.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nys_stream_push_samples(
    stream: *mut nys_stream,
    samples: *const nys_matrix,
    err: *mut nys_error,
) -> nys_status {
    // SAFETY: the API's contract.
    unsafe { with_handle(stream, err, |stream| Ok(stream.push_samples(read_matrix(samples, "samples")?)?)) }
}

/// Takes a step on a dense or sparse tile of a symmetric matrix, whose first entry is at `row` and `column`,
/// counted from 0. Tiles must cover both triangles evenly, many times, preferably in shuffled order.
///
/// `share` is the fraction of one pass over the matrix that this tile represents, and only scales the eigenvalues.
/// 0 means its area over n². If a pass omits the tiles that are zero and has K others, give 1/K.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nys_stream_push_tile(
    stream: *mut nys_stream,
    tile: *const nys_matrix,
    row: i64,
    column: i64,
    share: f64,
    err: *mut nys_error,
) -> nys_status {
    // SAFETY: the API's contract.
    unsafe {
        with_handle(stream, err, |stream| {
            let corner = [to_usize(row, "row")?, to_usize(column, "column")?];
            Ok(stream.push_tile(read_matrix(tile, "tile")?, corner, (share != 0.0).then_some(share))?)
        })
    }
}

/// Writes the current eigenpairs. Reading changes nothing in the stream.
///
/// If tiles have covered the matrix unevenly, or too few times, it writes them and returns `NYS_NOT_CONVERGED`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nys_stream_read(
    stream: *mut nys_stream,
    pairs: *mut nys_eigenpairs,
    err: *mut nys_error,
) -> nys_status {
    // SAFETY: the API's contract.
    unsafe {
        with_handle(stream, err, |stream| {
            Ok(stream.read(&mut read_struct(pairs, "pairs")?.borrow_output(stream.shape(), Dtype::F64)?)?)
        })
    }
}

/// Gives the number of samples or tiles that have been pushed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nys_stream_count(
    stream: *mut nys_stream,
    count: *mut u64,
    err: *mut nys_error,
) -> nys_status {
    // SAFETY: the API's contract.
    unsafe {
        with_handle(stream, err, |stream| {
            check_pointer(count, "count")?;
            store_result(count, stream.count());
            Ok(())
        })
    }
}

/// Like `nys_save`, for a stream.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nys_stream_save(
    stream: *mut nys_stream,
    path: *const c_char,
    err: *mut nys_error,
) -> nys_status {
    // SAFETY: the API's contract.
    unsafe { with_handle(stream, err, |stream| Ok(stream.save(read_path(path)?)?)) }
}

/// Restores a stream of the same n and k, with its options except for `threads`. On failure nothing changes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nys_stream_load(
    stream: *mut nys_stream,
    path: *const c_char,
    err: *mut nys_error,
) -> nys_status {
    // SAFETY: the API's contract.
    unsafe { with_handle(stream, err, |stream| Ok(stream.load(read_path(path)?)?)) }
}

/// Like `nys_save_buffer`, for a stream.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nys_stream_save_buffer(
    stream: *mut nys_stream,
    buffer: *mut c_void,
    capacity: u64,
    needed: *mut u64,
    err: *mut nys_error,
) -> nys_status {
    // SAFETY: the API's contract.
    unsafe {
        with_handle(stream, err, |stream| {
            match borrow_output_buffer(buffer.cast(), capacity, needed, stream.checkpoint_bytes()?)? {
                Some(destination) => Ok(stream.save_to(destination)?),
                None => Ok(()),
            }
        })
    }
}

/// Like `nys_stream_load`, from the `size` bytes at `buffer`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nys_stream_load_buffer(
    stream: *mut nys_stream,
    buffer: *const c_void,
    size: u64,
    err: *mut nys_error,
) -> nys_status {
    // SAFETY: the API's contract.
    unsafe {
        with_handle(stream, err, |stream| {
            Ok(stream.load_from(read_array(buffer.cast(), size as usize, "buffer")?)?)
        })
    }
}
