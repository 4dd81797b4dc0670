//! nystep as a `candle_nn::Optimizer`, which updates f32 variables in place on the CPU or on CUDA.

use std::cell::Cell;
use std::ops::Range;

use candle_core::backprop::GradStore;
use candle_core::{CpuStorage, DeviceLocation, Error, InplaceOp2, Layout, Result, Tensor, Var, bail};
use nystep::{Param, StepArgs, Tensors};
#[cfg(feature = "cuda")]
use {
    candle_core::CudaStorage,
    nystep::CudaTensors,
    nystep::cudarc::driver::{CudaView, CudaViewMut},
};

pub struct Config {
    pub lr: f64,
    /// nystep's options, except for `device`, which is that of the variables.
    pub options: String,
}

pub struct NyStep {
    optimizer: nystep::Optimizer,
    variables: Vec<Var>,
    lr: f64,
}

impl candle_nn::Optimizer for NyStep {
    type Config = Config;

    fn new(variables: Vec<Var>, config: Config) -> Result<Self> {
        let location = variables.first().map_or(DeviceLocation::Cpu, |variable| variable.device().location());
        let device = match location {
            DeviceLocation::Cpu => "cpu".into(),
            DeviceLocation::Cuda { gpu_id } => format!("cuda:{gpu_id}"),
            DeviceLocation::Metal { .. } => bail!("the variables are on Metal; expected the CPU or CUDA"),
        };
        let options = format!("{} device={device}", config.options);
        let mut optimizer = nystep::Optimizer::new(&options).map_err(Error::wrap)?;
        for (index, variable) in variables.iter().enumerate() {
            if variable.device().location() != location {
                bail!("variable {index} is on {:?}; expected {location:?}", variable.device().location());
            }
            optimizer
                .add_param(Param::new(format!("variable{index}"), variable.dims()))
                .map_err(Error::wrap)?;
        }
        Ok(Self { optimizer, variables, lr: config.lr })
    }

    fn step(&mut self, gradients: &GradStore) -> Result<()> {
        let mut pending = Vec::new();
        for (id, variable) in self.variables.iter().enumerate() {
            if let Some(gradient) = gradients.get(variable) {
                pending.push((id, variable.as_tensor(), gradient.contiguous()?));
            }
        }
        let step = Step {
            optimizer: &mut self.optimizer,
            variables: &self.variables,
            lr: self.lr,
            pending: &pending,
            host_slices: Vec::new(),
            #[cfg(feature = "cuda")]
            device_slices: Vec::new(),
        };
        step.borrow_next()
    }

    fn learning_rate(&self) -> f64 {
        self.lr
    }

    fn set_learning_rate(&mut self, lr: f64) {
        self.lr = lr;
    }
}

/// A step that is collecting its memory. Clipping and skipping need every variable in one call, but candle lends
/// mutable storage only to the callback of an in-place operation. Each callback therefore starts the next operation.
struct Step<'a> {
    optimizer: &'a mut nystep::Optimizer,
    variables: &'a [Var],
    lr: f64,
    /// The id, weights and gradient of each variable that is not borrowed yet.
    pending: &'a [(usize, &'a Tensor, Tensor)],
    host_slices: Vec<(usize, &'a mut [f32], &'a [f32])>,
    #[cfg(feature = "cuda")]
    device_slices: Vec<(usize, CudaViewMut<'a, f32>, CudaView<'a, f32>)>,
}

impl Step<'_> {
    fn borrow_next(mut self) -> Result<()> {
        let Some((id, weights, gradient)) = self.pending.split_off_first() else {
            return self.apply().map_err(Error::wrap);
        };
        weights.inplace_op2(gradient, &BorrowOp { id: *id, step: Cell::new(Some(self)) })
    }

    fn apply(self) -> nystep::Result<()> {
        let args = StepArgs::new(self.lr);
        #[cfg(feature = "cuda")]
        if let Some(candle_core::Device::Cuda(device)) = self.variables.first().map(|first| first.device()) {
            let stream = device.cuda_stream();
            let mut device_slices = self.device_slices;
            let mut tensors: Vec<_> = self.variables.iter().map(|_| CudaTensors::skip()).collect();
            for (id, weights, gradient) in &mut device_slices {
                tensors[*id] = CudaTensors::new(weights, gradient);
            }
            return self.optimizer.step_cuda(&stream, tensors, args);
        }
        let mut tensors: Vec<_> = self.variables.iter().map(|_| Tensors::skip()).collect();
        for (id, weights, gradient) in self.host_slices {
            tensors[id] = Tensors::new(weights, gradient);
        }
        self.optimizer.step(tensors, args).map(drop)
    }
}

struct BorrowOp<'a> {
    id: usize,
    step: Cell<Option<Step<'a>>>,
}

impl BorrowOp<'_> {
    fn take_step(&self) -> Step<'_> {
        self.step.take().expect("candle calls an operation once")
    }

    fn get_range(&self, layout: &Layout) -> Result<Range<usize>> {
        match layout.contiguous_offsets() {
            Some((start, end)) => Ok(start..end),
            None => bail!("variable {} is not contiguous", self.id),
        }
    }
}

impl InplaceOp2 for BorrowOp<'_> {
    fn name(&self) -> &'static str {
        "nystep"
    }

    fn cpu_fwd(
        &self,
        weights: &mut CpuStorage,
        weight_layout: &Layout,
        gradient: &CpuStorage,
        gradient_layout: &Layout,
    ) -> Result<()> {
        let (CpuStorage::F32(weights), CpuStorage::F32(gradient)) = (weights, gradient) else {
            bail!("variable {} and its gradient must be f32", self.id);
        };
        let weights = &mut weights[self.get_range(weight_layout)?];
        let gradient = &gradient[self.get_range(gradient_layout)?];
        let mut step = self.take_step();
        step.host_slices.push((self.id, weights, gradient));
        step.borrow_next()
    }

    #[cfg(feature = "cuda")]
    fn cuda_fwd(
        &self,
        weights: &mut CudaStorage,
        weight_layout: &Layout,
        gradient: &CudaStorage,
        gradient_layout: &Layout,
    ) -> Result<()> {
        let weights = weights.as_cuda_slice_mut()?.slice_mut(self.get_range(weight_layout)?);
        let gradient = gradient.as_cuda_slice()?.slice(self.get_range(gradient_layout)?);
        let mut step = self.take_step();
        step.device_slices.push((self.id, weights, gradient));
        step.borrow_next()
    }
}
