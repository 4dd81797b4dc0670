//! Addresses on the device, which the host never follows.

use std::marker::PhantomData;

use crate::memory::Address;

/// A `T *` to the kernels.
#[repr(transparent)]
pub struct Ptr<T>(pub u64, PhantomData<fn() -> T>);

impl<T> Clone for Ptr<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Ptr<T> {}

// SAFETY: it is a u64.
unsafe impl<T> bytemuck::Zeroable for Ptr<T> {}
// SAFETY: as above.
unsafe impl<T: 'static> bytemuck::Pod for Ptr<T> {}

impl<T> Ptr<T> {
    pub const NULL: Self = Self::new(0);

    pub const fn new(address: u64) -> Self {
        Self(address, PhantomData)
    }

    /// The one `count` elements on.
    pub fn add(self, count: usize) -> Self {
        Self::new(self.0 + (count * size_of::<T>()) as u64)
    }

    pub fn cast<U>(self) -> Ptr<U> {
        Ptr::new(self.0)
    }

    pub fn raw<U>(self) -> *mut U {
        std::ptr::with_exposed_provenance_mut(self.0 as usize)
    }
}

impl<T> From<Address> for Ptr<T> {
    fn from(address: Address) -> Self {
        Self::new(address.0.expose_provenance() as u64)
    }
}

impl<T> From<Ptr<T>> for Address {
    fn from(pointer: Ptr<T>) -> Self {
        Self(pointer.raw())
    }
}
