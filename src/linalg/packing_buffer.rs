//! faer's packing buffer. Each thread allocates one in its first large product, and aborts if that fails.

use std::cell::Cell;
use std::sync::atomic::{AtomicUsize, Ordering};

use faer::linalg::matmul::matmul;
use faer::{Accum, MatMut, MatRef, Par};

use crate::error::Result;
use crate::memory::ensure_headroom;

thread_local! {
    static IS_ALLOCATED: Cell<bool> = const { Cell::new(false) };
}

/// Makes faer allocate this thread's buffer now, after a check that it fits. Threads that start together must
/// call it one at a time.
pub fn allocate_packing_buffer() -> Result<()> {
    const ORDER: usize = 24;
    const PURPOSE: &str = "a thread's packing buffer";
    // 0 until it is known. Unlike a lock, an atomic is safe to use after `fork`.
    static BUFFER_BYTES: AtomicUsize = AtomicUsize::new(0);
    if IS_ALLOCATED.get() {
        return Ok(());
    }
    if BUFFER_BYTES.load(Ordering::Relaxed) == 0 {
        ensure_headroom(0, PURPOSE)?;
        BUFFER_BYTES.store(estimate_buffer_bytes(), Ordering::Relaxed);
    }
    ensure_headroom(BUFFER_BYTES.load(Ordering::Relaxed), PURPOSE)?;
    let factor = MatRef::<f64>::from_row_major_slice(&[0.0; ORDER * ORDER], ORDER, ORDER);
    let mut product = [0.0; ORDER * ORDER];
    let product = MatMut::from_column_major_slice_mut(&mut product, ORDER, ORDER);
    matmul(product, Accum::Replace, factor, factor, 1.0, Par::Seq);
    IS_ALLOCATED.set(true);
    Ok(())
}

/// faer does not expose the size. On x86-64 it is twice the total L3 cache of the machine, where that counts as
/// at least 2 MiB and at least four L2 caches.
fn estimate_buffer_bytes() -> usize {
    const DEFAULT_CACHE_BYTES: usize = 32 << 20;
    let l2_bytes = read_cache_bytes(2).unwrap_or(0);
    2 * read_total_l3_bytes().unwrap_or(DEFAULT_CACHE_BYTES).max(4 * l2_bytes).max(2 << 20)
}

fn read_total_l3_bytes() -> Option<usize> {
    let sharing_count = read_cpu_count("cpu0/cache/index3/shared_cpu_list")?;
    Some(read_cache_bytes(3)? * read_cpu_count("online")?.div_ceil(sharing_count))
}

fn read_cache_bytes(level: usize) -> Option<usize> {
    let text = read_cpu_attribute(&format!("cpu0/cache/index{level}/size"))?;
    Some(text.trim().strip_suffix('K')?.parse::<usize>().ok()? << 10)
}

/// The number of processors in a list such as "0-3,8".
fn read_cpu_count(path: &str) -> Option<usize> {
    let count_range = |range: &str| {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        Some(last.parse::<usize>().ok()?.checked_sub(first.parse().ok()?)? + 1)
    };
    read_cpu_attribute(path)?.trim().split(',').map(count_range).sum()
}

fn read_cpu_attribute(path: &str) -> Option<String> {
    std::fs::read_to_string(format!("/sys/devices/system/cpu/{path}")).ok()
}
