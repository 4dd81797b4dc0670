//! Trains a small language model with AdamW at several learning rates, and then with the CLEAN rules at the best.

mod corpus;
mod layers;
mod model;
mod plot;

use std::error::Error;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use clap::Parser;
use corpus::Corpus;
use indicatif::{ProgressBar, ProgressStyle};
use model::{CONTEXT, TENSORS};
use nystep::{Optimizer, Param, Rule, StepArgs, Tensors};

const WINDOWS_PER_STEP: usize = 16;
const CURVE_POINT_COUNT: u32 = 12;

/// Trains a byte-level transformer with AdamW at several learning rates, then with the CLEAN rules at the best one.
#[derive(Parser)]
struct Arguments {
    /// UTF-8 text to train on, from 20 KiB to 1 GiB [default: this project's sources]
    text_file: Option<PathBuf>,
    /// Steps in each run
    #[arg(long, default_value_t = 600, value_parser = clap::value_parser!(u32).range(1..))]
    steps: u32,
    /// Peak learning rates to try AdamW at
    #[arg(long, value_delimiter = ',', default_value = "0.002,0.003,0.004,0.006")]
    rates: Vec<f64>,
    /// More options for the AdamW runs
    #[arg(long, default_value = "beta1=0.8 beta2=0.99 weight_decay=0.1")]
    adamw: String,
    /// More options for the CLEAN runs
    #[arg(long, default_value = "weight_decay=0.1")]
    clean: String,
    /// Seed of the initial weights and of the batches
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// Where to write the loss curves
    #[arg(long, default_value = "loss.svg")]
    plot: PathBuf,
}

struct Run {
    rule: Rule,
    lr: f64,
    /// Steps and validation losses.
    curve: Vec<(u32, f32)>,
    state_bytes: usize,
    /// Without validation.
    time: Duration,
    optimizer_time: Duration,
}

impl Run {
    fn loss(&self) -> f32 {
        self.curve.last().map_or(f32::NAN, |point| point.1)
    }
}

fn create_optimizer(rule: Rule, options: &str) -> nystep::Result<Optimizer> {
    let mut optimizer = Optimizer::new(&format!("rule={rule} clip_norm=1 {options}"))?;
    let no_decay = optimizer.add_group("weight_decay=0")?;
    for (name, shape, is_stacked) in TENSORS {
        let group = if name.ends_with("norm") { no_decay } else { 0 };
        optimizer.add_param(Param { group, batch_dims: is_stacked.into(), ..Param::new(name, shape) })?;
    }
    Ok(optimizer)
}

/// Linear warm-up over the first tenth of the steps, then linear decay to zero.
fn get_lr_scale(step: u32, steps: u32) -> f64 {
    let progress = (f64::from(step) - 0.5) / f64::from(steps);
    (progress / 0.1).min((1.0 - progress) / 0.9)
}

/// Every run has the same initial weights and the same batches.
fn train(
    corpus: &Corpus,
    arguments: &Arguments,
    rule: Rule,
    options: &str,
    lr: f64,
) -> Result<Run, Box<dyn Error>> {
    let (mut optimizer, mut random, steps) =
        (create_optimizer(rule, options)?, fastrand::Rng::with_seed(arguments.seed), arguments.steps);
    let (mut weights, state_bytes) = (model::create_weights(&mut random), optimizer.report().state_bytes);
    let mut run = Run {
        rule,
        lr,
        curve: Vec::new(),
        state_bytes,
        time: Duration::ZERO,
        optimizer_time: Duration::ZERO,
    };
    let style = ProgressStyle::with_template("{prefix} {bar:30} {pos}/{len} {msg}")?;
    let progress = ProgressBar::new(steps.into()).with_style(style).with_prefix(format!("{rule}, lr {lr}"));

    for step in 1..=steps {
        let start = Instant::now();
        let gradient = model::compute_gradient(&weights, &corpus.sample_batch(WINDOWS_PER_STEP, &mut random));

        let step_start = Instant::now();
        let mut args = StepArgs::new(lr * get_lr_scale(step, steps));
        args.grad_multiplier = 1.0 / (WINDOWS_PER_STEP * CONTEXT) as f64;
        optimizer.step(weights.iter_mut().zip(&gradient).map(|(w, g)| Tensors::new(w, g)), args)?;
        run.optimizer_time += step_start.elapsed();
        run.time += start.elapsed();

        if step % steps.div_ceil(CURVE_POINT_COUNT) == 0 || step == steps {
            run.curve.push((step, model::compute_loss(&weights, &corpus.validation_windows())));
            progress.set_message(format!("validation loss {:.3}", run.loss()));
        }
        progress.inc(1);
    }
    progress.finish_and_clear();
    eprintln!("{rule}, lr {lr}: validation loss {:.4} after {:.1?}", run.loss(), run.time);
    Ok(run)
}

fn compare_optimizers(arguments: &Arguments) -> Result<(), Box<dyn Error>> {
    let (corpus, source) = match &arguments.text_file {
        Some(path) => (Corpus::from_file(path)?, format!("{:?}", path.file_name().unwrap_or_default())),
        None => (Corpus::from_sources()?, "nystep's sources".into()),
    };
    // Validates the last runs' options before the other runs start.
    create_optimizer(Rule::Clean, &arguments.clean)?;
    create_optimizer(Rule::CleanPolar, &arguments.clean)?;
    let weight_count: usize = TENSORS.iter().map(|(_, shape, _)| shape.iter().product::<usize>()).sum();
    eprintln!(
        "Training {weight_count} weights on {} bytes of {source}, {} steps per run",
        corpus.byte_count(),
        arguments.steps
    );

    let runs = arguments.rates.iter().map(|&lr| train(&corpus, arguments, Rule::AdamW, &arguments.adamw, lr));
    let runs = runs.collect::<Result<Vec<_>, _>>()?.into_iter().filter(|run| run.loss().is_finite());
    let adamw = runs.min_by(|a, b| a.loss().total_cmp(&b.loss())).ok_or("AdamW diverged at every rate")?;
    let clean = train(&corpus, arguments, Rule::Clean, &arguments.clean, adamw.lr)?;
    let polar = train(&corpus, arguments, Rule::CleanPolar, &arguments.clean, adamw.lr)?;

    println!("\nrule         lr       validation loss  state bytes  time (s)  in the optimizer (s)");
    for run @ Run { rule, lr, state_bytes, .. } in [&adamw, &clean, &polar] {
        let (loss, time, optimizer_time) =
            (run.loss(), run.time.as_secs_f64(), run.optimizer_time.as_secs_f64());
        println!("{rule:<12} {lr:<8} {loss:<16.4} {state_bytes:<12} {time:<9.1} {optimizer_time:.2}");
    }
    let (svg, path) = (
        plot::render_loss_curves([&adamw, &clean, &polar], &format!("A byte-level transformer on {source}"))?,
        arguments.plot.display(),
    );
    std::fs::write(&arguments.plot, svg).map_err(|cause| format!("{path}: {cause}"))?;
    println!("\nThe loss curves are in {path}");
    Ok(())
}

fn main() -> ExitCode {
    compare_optimizers(&Arguments::parse()).map_or_else(
        |cause| {
            eprintln!("error: {cause}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}
