//! Fits a small network with candle's AdamW and with nystep.
//!
//!     cargo run --release                            # in this directory
//!     cargo run --release --features cuda -- cuda    # needs a CUDA toolkit, as candle does

mod optimizer;

use candle_core::{DType, Device, Module, Result, Tensor, Var, bail};
use candle_nn::{Activation, AdamW, Optimizer, VarBuilder, VarMap, linear, loss, seq};

use optimizer::{Config, NyStep};

const INPUT_COUNT: usize = 32;
const HIDDEN_COUNT: usize = 64;
const OUTPUT_COUNT: usize = 24;
const STEP_COUNT: u32 = 200;
const LEARNING_RATE: f64 = 0.01;

/// Trains a new network on fresh batches, and returns its first and last loss.
fn train<O: Optimizer>(teacher: &Tensor, create: impl FnOnce(Vec<Var>) -> Result<O>) -> Result<[f32; 2]> {
    let device = teacher.device();
    let variables = VarMap::new();
    let builder = VarBuilder::from_varmap(&variables, DType::F32, device);
    let model = seq()
        .add(linear(INPUT_COUNT, HIDDEN_COUNT, builder.pp("hidden"))?)
        .add(Activation::Silu)
        .add(linear(HIDDEN_COUNT, OUTPUT_COUNT, builder.pp("output"))?);
    let compute_loss = || {
        let inputs = Tensor::randn(0f32, 1.0, (64, INPUT_COUNT), device)?;
        loss::mse(&model.forward(&inputs)?, &inputs.matmul(teacher)?)
    };

    let mut optimizer = create(variables.all_vars())?;
    let first_loss = compute_loss()?.to_scalar()?;
    for step in 0..STEP_COUNT {
        optimizer.set_learning_rate(LEARNING_RATE * f64::from(STEP_COUNT - step) / f64::from(STEP_COUNT));
        optimizer.backward_step(&compute_loss()?)?;
    }
    Ok([first_loss, compute_loss()?.to_scalar()?])
}

fn main() -> Result<()> {
    let device = match std::env::args().nth(1).as_deref() {
        None | Some("cpu") => Device::Cpu,
        Some("cuda") => Device::new_cuda(0)?,
        Some(name) => bail!("the device is {name:?}; expected cpu or cuda"),
    };
    let teacher = Tensor::randn(0f32, (INPUT_COUNT as f32).powf(-0.5), (INPUT_COUNT, OUTPUT_COUNT), &device)?;

    let [first_loss, last_loss] = train(&teacher, |variables| AdamW::new_lr(variables, LEARNING_RATE))?;
    println!("candle's AdamW: loss {first_loss:.2e} to {last_loss:.2e}");
    let config = Config { lr: LEARNING_RATE, options: "rank=8 clip_norm=1 weight_decay=0.01".into() };
    let [first_loss, last_loss] = train(&teacher, |variables| NyStep::new(variables, config))?;
    println!("nystep: loss {first_loss:.2e} to {last_loss:.2e}");
    Ok(())
}
