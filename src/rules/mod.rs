//! The update rules. Each file gives one rule's equations, its state and its step.

pub mod adam_replay;
mod adamw;
mod clean;
mod clean_core;
mod clean_polar;
mod equalize;
mod muon;
mod newton_schulz;
mod quantized;
mod sgd;
mod soap;
mod stiefel;
mod subspace;

use crate::ir::{Builder, Input, Math, MatrixShape, Program, View};
use crate::options::{Rule, RuleConfig};

/// The largest magnitude of an element of a CLEAN rule's update, before the learning rate.
const UPDATE_LIMIT: f64 = 10.0;

pub fn build_program(config: RuleConfig, matrix_shape: MatrixShape) -> Program {
    let mut ir = Builder::new(matrix_shape);
    match config.rule {
        Rule::Clean => clean::build_step(&mut ir, config),
        Rule::CleanCore => clean_core::build_step(&mut ir, config),
        Rule::CleanPolar => clean_polar::build_step(&mut ir, config),
        Rule::AdamW => adamw::build_step(&mut ir, config),
        Rule::Sgd => sgd::build_step(&mut ir, config),
        Rule::Muon => muon::build_step(&mut ir, config),
        Rule::Soap => soap::build_step(&mut ir, config),
        Rule::Stiefel => stiefel::build_step(&mut ir),
    }
    ir.finish()
}

/// The weights w = (1 − β)/(1 − βᵗ) under which running means need no further bias correction.
fn compute_averaging_weights(ir: &mut Builder) -> [View; 2] {
    [Input::Beta1, Input::Beta2].map(|beta| ir.eval_f64((1.0 - beta) / (1.0 - beta.pow(Input::Step))))
}

/// The largest gradient element whose square the compute dtype can hold.
fn get_square_limit(ir: &Builder) -> f64 {
    ir.select_by_dtype(1e19, 1e150)
}

/// The largest gradient element that a momentum can hold, with headroom for the sums that update it.
fn get_sum_limit(ir: &Builder) -> f64 {
    ir.select_by_dtype(1e37, 1e300)
}
