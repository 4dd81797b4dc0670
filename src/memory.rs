//! Host memory whose allocation can fail.
//!
//! Rust aborts when an ordinary allocation fails. Large arrays and growing collections are therefore allocated
//! fallibly. Code that makes many small allocations, in this crate or in a dependency, first calls
//! [`ensure_headroom`] with an upper bound on their total.

use crate::error::{Result, error};

/// Every array in state and scratch starts on a cache line.
pub const ALIGN: usize = 64;

/// Covers the allocations whose total does not depend on the input, such as one program or one set of options.
const HEADROOM_BYTES: usize = 1 << 20;

/// Fails unless `bytes` plus [`HEADROOM_BYTES`] can be allocated now. The probe's pages are never touched.
pub fn ensure_headroom(bytes: usize, purpose: impl std::fmt::Display) -> Result<()> {
    let bytes = bytes.saturating_add(HEADROOM_BYTES);
    let mut probe = Vec::<u8>::new();
    probe
        .try_reserve_exact(bytes)
        .map_err(|_| error!(OutOfMemory, "cannot allocate {bytes} bytes for {purpose}"))?;
    // The optimiser would otherwise remove the unused allocation, and assume that it succeeds.
    std::hint::black_box(probe.as_mut_ptr());
    Ok(())
}

/// Gives `vector` the capacity for `len` elements in total. It allocates only if the capacity is lower.
pub fn ensure_capacity<T>(vector: &mut Vec<T>, len: usize, purpose: &str) -> Result<()> {
    if vector.capacity() >= len {
        return Ok(());
    }
    (vector.try_reserve(len - vector.len()))
        .map_err(|_| error!(OutOfMemory, "cannot allocate {len} elements for {purpose}"))?;
    ensure_headroom(0, purpose)
}

/// A fallible `vec![value; len]`.
pub fn allocate_filled<T: Clone>(len: usize, value: T, purpose: &str) -> Result<Vec<T>> {
    let mut elements = Vec::new();
    ensure_capacity(&mut elements, len, purpose)?;
    elements.resize(len, value);
    Ok(elements)
}

/// A fallible `vec![0.0; len]`.
pub fn allocate_zeros(len: usize, purpose: &str) -> Result<Vec<f64>> {
    allocate_filled(len, 0.0, purpose)
}

/// Zeroed, aligned bytes, written through raw pointers by the tasks of a step.
#[derive(Default)]
pub struct Block {
    /// Owns the allocation. It is reached only through `start`.
    _bytes: Vec<u8>,
    start: Address,
}

impl Block {
    /// Allocates `len` bytes. `purpose` goes into the error.
    pub fn zeroed(len: usize, purpose: impl std::fmt::Display) -> Result<Self> {
        let mut bytes: Vec<u8> = bytemuck::try_zeroed_vec(len.saturating_add(ALIGN))
            .map_err(|()| error!(OutOfMemory, "cannot allocate {len} bytes for {purpose}"))?;
        ensure_headroom(0, purpose)?;
        let start = bytes.as_mut_ptr();
        let start = Address(start.wrapping_add(start.align_offset(ALIGN)));
        prefer_huge_pages(start, len);
        Ok(Self { _bytes: bytes, start })
    }

    pub fn start(&self) -> Address {
        self.start
    }
}

/// State is streamed once a step, so with small pages much of that time goes to page walks.
pub fn prefer_huge_pages(start: Address, len: usize) {
    const HUGE_PAGE: usize = 2 << 20;
    let padding = start.0.align_offset(HUGE_PAGE);
    if len >= padding + HUGE_PAGE {
        #[cfg(target_os = "linux")]
        // SAFETY: the range is inside the allocation, and the advice does not change its contents.
        unsafe {
            libc::madvise(
                start.add(padding).cast(),
                (len - padding) / HUGE_PAGE * HUGE_PAGE,
                libc::MADV_HUGEPAGE,
            );
        }
    }
}

/// A pointer that may cross threads. Code that dereferences it must ensure exclusive access.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Address(pub *mut u8);

// SAFETY: an address is only a number; every dereference is `unsafe` and has its own justification.
unsafe impl Send for Address {}
// SAFETY: as for `Send`.
unsafe impl Sync for Address {}

impl Address {
    /// Aligned and not null: the address of something with no elements.
    pub const DANGLING: Self = Self(std::ptr::without_provenance_mut(ALIGN));

    pub fn from_ptr<T>(pointer: *const T) -> Self {
        Self(pointer.cast_mut().cast())
    }

    #[inline(always)]
    pub fn add(self, bytes: usize) -> Self {
        Self(self.0.wrapping_add(bytes))
    }

    #[inline(always)]
    pub fn offset(self, bytes: isize) -> Self {
        Self(self.0.wrapping_offset(bytes))
    }

    #[inline(always)]
    pub fn cast<T>(self) -> *mut T {
        self.0.cast()
    }

    #[inline(always)]
    pub fn is_null(self) -> bool {
        self.0.is_null()
    }
}

/// Assigns aligned offsets in a block that is yet to be allocated.
#[derive(Clone, Copy, Default)]
pub struct LayoutBuilder {
    /// Saturates, so an overflowing total fails at allocation.
    pub bytes: usize,
}

impl LayoutBuilder {
    /// Appends an array of `bytes` bytes, and returns its offset.
    pub fn reserve(&mut self, bytes: usize) -> usize {
        let offset = self.bytes;
        self.bytes = offset.saturating_add(bytes.div_ceil(ALIGN).saturating_mul(ALIGN));
        offset
    }
}
