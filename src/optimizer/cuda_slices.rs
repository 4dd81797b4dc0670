//! Steps over cudarc's device slices.

use cudarc::driver::{CudaStream, DevicePtr, DevicePtrMut, DriverError, SyncOnDrop, result};

use super::Optimizer;
use super::slices::{Slice, Tensors};
use super::step::{AllReduce, Phases, StepArgs, Sums};
use crate::dtype::{Dtype, Element};
use crate::error::{Result, ensure};
use crate::memory::Address;
use crate::options::Device;

/// Orders a stream after the earlier uses of a slice. Dropping the guard orders later uses after that stream.
type Acquire<'a> = Box<dyn FnOnce(&'a CudaStream) -> (Slice, SyncOnDrop<'a>) + 'a>;

fn convert_address(address: u64) -> Address {
    Address(std::ptr::with_exposed_provenance_mut(address as usize))
}

fn borrow_readable<'a, E: Element>(elements: &'a impl DevicePtr<E>) -> Acquire<'a> {
    Box::new(move |stream| {
        let (address, guard) = elements.device_ptr(stream);
        (Slice { start: convert_address(address), len: elements.len(), dtype: E::DTYPE }, guard)
    })
}

fn borrow_writable<'a, E>(elements: &'a mut impl DevicePtrMut<E>, dtype: Dtype) -> Acquire<'a> {
    let len = elements.len();
    Box::new(move |stream| {
        let (address, guard) = elements.device_ptr_mut(stream);
        (Slice { start: convert_address(address), len, dtype }, guard)
    })
}

/// One parameter's device memory for one step: [`Tensors`] over cudarc's slices and views.
#[derive(Default)]
pub struct CudaTensors<'a> {
    weights: Option<Acquire<'a>>,
    gradient: Option<Acquire<'a>>,
    low_precision_weights: Option<Acquire<'a>>,
    delta: Option<Acquire<'a>>,
    /// The length of each is in bytes, and its dtype is not read.
    state: Vec<Acquire<'a>>,
}

impl<'a> CudaTensors<'a> {
    /// Weights to update in place, and their gradient.
    pub fn new<W: Element, G: Element>(
        weights: &'a mut impl DevicePtrMut<W>,
        gradient: &'a impl DevicePtr<G>,
    ) -> Self {
        Self {
            weights: Some(borrow_writable(weights, W::DTYPE)),
            gradient: Some(borrow_readable(gradient)),
            ..Self::default()
        }
    }

    /// No gradient: the step leaves this parameter unchanged, and applies no decay.
    pub fn skip() -> Self {
        Self::default()
    }

    /// A buffer that receives the weight delta. The weights are only read, and only decay needs them.
    pub fn change<W: Element, G: Element>(
        delta: &'a mut impl DevicePtrMut<W>,
        weights: Option<&'a impl DevicePtr<W>>,
        gradient: &'a impl DevicePtr<G>,
    ) -> Self {
        Self {
            weights: weights.map(borrow_readable),
            gradient: Some(borrow_readable(gradient)),
            delta: Some(borrow_writable(delta, W::DTYPE)),
            ..Self::default()
        }
    }

    /// The low-precision weights of a parameter that was registered with a `copy_dtype`.
    pub fn with_copy<C: Element>(self, low_precision_weights: &'a mut impl DevicePtrMut<C>) -> Self {
        Self { low_precision_weights: Some(borrow_writable(low_precision_weights, C::DTYPE)), ..self }
    }

    /// With `state=host`: the bytes of each of [`Optimizer::state_arrays`], aligned for its type.
    pub fn with_state(self, state: &'a mut [impl DevicePtrMut<u8>]) -> Self {
        Self {
            state: state.iter_mut().map(|bytes| borrow_writable(bytes, Dtype::default())).collect(),
            ..self
        }
    }
}

impl std::fmt::Debug for CudaTensors<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("CudaTensors").finish_non_exhaustive()
    }
}

impl Optimizer {
    /// Enqueues a step on `stream`, given the tensors of every parameter in the order of their ids.
    ///
    /// [`Self::outcome`] has its outcome after [`Self::wait`]. An `all_reduce` gets a host copy of its sums, for
    /// which the step waits.
    pub fn step_cuda<'a, I>(&mut self, stream: &'a CudaStream, tensors: I, args: StepArgs) -> Result<()>
    where
        I: IntoIterator<Item = CudaTensors<'a>, IntoIter: ExactSizeIterator>,
    {
        self.step_device_slices(stream, tensors.into_iter().enumerate(), false, args)
    }

    /// Like [`Self::step_cuda`] for some parameters, each given with its id. It cannot be used with `clip_norm`.
    pub fn step_some_cuda<'a, I>(&mut self, stream: &'a CudaStream, tensors: I, args: StepArgs) -> Result<()>
    where
        I: IntoIterator<Item = (usize, CudaTensors<'a>), IntoIter: ExactSizeIterator>,
    {
        self.step_device_slices(stream, tensors.into_iter(), true, args)
    }

    fn step_device_slices<'a>(
        &mut self,
        stream: &'a CudaStream,
        entries: impl ExactSizeIterator<Item = (usize, CudaTensors<'a>)>,
        is_partial: bool,
        mut args: StepArgs,
    ) -> Result<()> {
        ensure!(
            self.options.device != Device::Cpu,
            Unsupported,
            "CudaTensors need device=cuda, but the optimizer has device=cpu"
        );
        self.begin_step(entries.len(), is_partial, Phases::All)?;
        self.validator.device.stream = Address::from_ptr(stream.cu_stream());
        let mut guards = Vec::new();
        let mut acquire_slice = |acquire: Acquire<'a>| {
            let (slice, guard) = acquire(stream);
            guards.push(guard);
            // An empty slice may have a null address, which would mean that there is no tensor.
            if slice.len == 0 { Slice { start: Address::DANGLING, ..slice } } else { slice }
        };
        for (id, entry) in entries {
            let tensors = Tensors {
                weights: entry.weights.map(&mut acquire_slice),
                gradient: entry.gradient.map(&mut acquire_slice),
                low_precision_weights: entry.low_precision_weights.map(&mut acquire_slice),
                delta: entry.delta.map(&mut acquire_slice),
                ..Tensors::default()
            };
            let state: Vec<Slice> = entry.state.into_iter().map(&mut acquire_slice).collect();
            let state_bytes = state.iter().map(|slice| slice.len);
            let pointers =
                tensors.get_pointers(id, self.get_param(id)?, self.options.has_caller_state, state_bytes)?;
            self.validator.add(&self.plan.params[id], pointers, state.iter().map(|slice| slice.start))?;
        }
        let mut all_reduce = self.take_all_reduce(&mut args)?.map(|mut all_reduce| {
            // SAFETY: the CUDA backend passes `len` numbers of this type, with its context current.
            move |data: *mut u8, len: usize, dtype: Dtype, mesh_axes| unsafe {
                let all_reduce = &mut |sums: Sums| all_reduce(sums, mesh_axes);
                match dtype {
                    Dtype::F64 => reduce_on_host(stream, data, len, all_reduce, |sums| Sums::F64(sums)),
                    _ => reduce_on_host(stream, data, len, all_reduce, |sums| Sums::F32(sums)),
                }
            }
        });
        // SAFETY: every slice has its layout's type and extent. The guards, which are dropped after this, order any
        // later use of it, and its deallocation, after the step.
        unsafe { self.finish_step(&args, all_reduce.as_mut().map(|sum| sum as _)) }.map(drop)
    }
}

/// Passes a host copy of the `len` numbers at `data` to `all_reduce`, and copies the sums back.
///
/// # Safety
/// `data` must hold `len` numbers of type `T` on the device, and the stream's context must be current.
unsafe fn reduce_on_host<T: Clone + Default>(
    stream: &CudaStream,
    data: *mut u8,
    len: usize,
    all_reduce: &mut AllReduce,
    wrap: fn(&mut [T]) -> Sums,
) -> std::result::Result<(), String> {
    let address = data.expose_provenance() as u64;
    let mut sums = vec![T::default(); len];
    // SAFETY: the stream is valid.
    let synchronize = |copied: std::result::Result<(), DriverError>| unsafe {
        copied.and(result::stream::synchronize(stream.cu_stream())).map_err(|cause| cause.to_string())
    };
    // SAFETY: the caller's contract. Each copy is done before `sums` is used again.
    unsafe {
        synchronize(result::memcpy_dtoh_async(&mut sums, address, stream.cu_stream()))?;
        all_reduce(wrap(&mut sums))?;
        synchronize(result::memcpy_htod_async(address, &sums, stream.cu_stream()))
    }
}
