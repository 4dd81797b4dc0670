//! Decides whether shift-and-invert would find the smallest eigenvalues sooner than Lanczos: first from the matrix's
//! entries alone, and then from the progress of a Lanczos run.
//!
//! The decision compares operation counts, not times, so it is reproducible. Each estimate of the factor's cost is
//! more accurate and more expensive than the one before, and is made only if Lanczos is predicted to cost more.

use super::graph_search::{GraphShape, search_graph};
use super::shifted_matrix::ShiftedMatrix;
use super::{Inverse, SHIFT_MARGIN, ShiftDistance, estimate_iteration_cost};
use crate::eigen::entry_bounds::EntryBounds;
use crate::eigen::matrix::Matrix;
use crate::eigen::operand::OperandSource;
use crate::eigen::operator::Operator;
use crate::eigen::panels::WIDTH;
use crate::eigen::problem::{Problem, RESIDUAL_FLOOR};
use crate::error::Result;
use crate::options::eigen::Which;

/// The cost of copying and ordering a sparse matrix, for each entry.
const ANALYSIS_COST_PER_ENTRY: f64 = 50.0;
/// The ordering's further cost for each squared vertex of a separator.
const ANALYSIS_COST_PER_FILL: f64 = 0.25;
/// Shifts are tried at these multiples of the residual below the smallest Ritz value.
const RESIDUAL_MULTIPLES: [f64; 3] = [2.0, 8.0, 32.0];
/// Without a Lanczos run, a shift must be within this fraction of the spectrum's width of the smallest eigenvalue.
const MAX_SHIFT_DISTANCE: f64 = 0.03;
/// The factor in the fit of [`predict_lanczos_cost`] to measured runs.
const PASSES_PER_LEVEL: f64 = 2.0;
/// The share of a pass of block Lanczos in its orthogonalisation, for each row: a constant, and a part for each panel.
const PASS_OVERHEADS: [f64; 2] = [10.0, 5.0];

/// The state of a Lanczos run on the negated operator. Costs are in sparse entries of a product with a panel.
pub struct Forecast {
    pub spent_cost: f64,
    pub remaining_cost: f64,
    /// The leading Ritz value and its residual.
    pub value: f64,
    pub residual: f64,
    pub norm: f64,
}

enum Stage<'a> {
    /// Only the matrix's size is known.
    Initial,
    Searched(GraphShape),
    Analysed(Box<ShiftedMatrix<'a>>),
    Factorised(Box<Inverse<'a>>),
    /// It does not apply, has failed, or has been used.
    Closed,
}

pub struct Router<'a> {
    stage: Stage<'a>,
    source: OperandSource<'a>,
}

impl<'a> Router<'a> {
    pub fn new(problem: &Problem<'a>) -> Self {
        let options = problem.options;
        let is_open = options.which == Which::Smallest
            && options.max_passes.is_none()
            && options.factor_memory != Some(0)
            && matches!(problem.source, OperandSource::Stored(_));
        Self { stage: if is_open { Stage::Initial } else { Stage::Closed }, source: problem.source }
    }

    pub fn is_open(&self) -> bool {
        !matches!(self.stage, Stage::Closed)
    }

    pub fn has_inverse(&self) -> bool {
        matches!(self.stage, Stage::Factorised(_))
    }

    /// The factorisation that it has made, if any.
    pub fn take_inverse(&mut self) -> Option<Inverse<'a>> {
        match std::mem::replace(&mut self.stage, Stage::Closed) {
            Stage::Factorised(inverse) => Some(*inverse),
            stage => {
                self.stage = stage;
                None
            }
        }
    }

    /// Factorises a sparse matrix if its entries give a good shift, and its graph predicts a long Lanczos run. That
    /// covers most Laplacians and stiffness matrices. `operator` must have been validated.
    pub fn examine_entries(&mut self, operator: &mut Operator, problem: &Problem) {
        let (OperandSource::Stored(matrix), Stage::Initial) = (self.source, &self.stage) else { return };
        let bounds = EntryBounds::new(matrix, operator.scale.abs());
        let margin = SHIFT_MARGIN * bounds.norm;
        let semidefinite_shifts = get_semidefinite_shifts(problem, bounds.norm);
        let may_be_semidefinite = !bounds.has_negative_minor && bounds.min_quotient > semidefinite_shifts[1];
        let shifts = match may_be_semidefinite && bounds.lower < -margin {
            true => semidefinite_shifts.to_vec(),
            false => vec![bounds.lower - margin],
        };
        let shift = shifts[0];
        if bounds.min_quotient - shift > MAX_SHIFT_DISTANCE * (bounds.upper - shift) {
            return;
        }
        let Ok(shape) = search_graph(matrix) else { return };
        self.stage = Stage::Searched(shape);
        let cost = predict_lanczos_cost(problem, operator.cost, &bounds, shift, shape);
        if let Some(mut shifted) = self.analyse_within(operator, problem, matrix, cost, ShiftDistance::Near) {
            self.stage = match factorise_below(operator, problem, &mut shifted, shifts, bounds.norm) {
                Ok(Some(inverse)) => Stage::Factorised(inverse),
                Ok(None) => Stage::Analysed(shifted),
                Err(_) => Stage::Closed,
            };
        }
    }

    /// Whether it has factorised the matrix. If the factor does not fit or cannot be allocated, Lanczos continues.
    pub fn should_reroute(
        &mut self,
        operator: &mut Operator,
        problem: &Problem,
        forecast: &Forecast,
    ) -> bool {
        let OperandSource::Stored(matrix) = self.source else { return false };
        // If the prediction is too low, the spent cost still limits the loss to a factor of three.
        let cost = forecast.remaining_cost.max(0.5 * forecast.spent_cost);
        let Some(mut shifted) = self.analyse_within(operator, problem, matrix, cost, ShiftDistance::Far)
        else {
            return false;
        };

        let bounds = EntryBounds::new(matrix, operator.scale.abs());
        let norm = bounds.norm.max(forecast.norm);
        let smallest = -forecast.value;
        let ritz_shifts = RESIDUAL_MULTIPLES.map(|multiple| {
            (smallest - multiple * forecast.residual).max(bounds.lower) - SHIFT_MARGIN * norm
        });
        let mut shifts = get_semidefinite_shifts(problem, norm).to_vec();
        shifts.retain(|&shift| shift < smallest && shift > ritz_shifts[0]);
        shifts.extend(ritz_shifts);
        if let Ok(Some(inverse)) = factorise_below(operator, problem, &mut shifted, shifts, norm) {
            self.stage = Stage::Factorised(inverse);
        }
        self.has_inverse()
    }

    /// Refines the estimate of shift-and-invert's cost while that is below `max_cost`. If the last estimate is too, it
    /// returns the analysis and closes the router.
    fn analyse_within(
        &mut self,
        operator: &Operator,
        problem: &Problem,
        matrix: Matrix<'a>,
        max_cost: f64,
        distance: ShiftDistance,
    ) -> Option<Box<ShiftedMatrix<'a>>> {
        let entry_cost = if problem.is_dense() { 2.0 } else { ANALYSIS_COST_PER_ENTRY };
        let min_cost = entry_cost * matrix.entry_count() as f64
            + estimate_iteration_cost(problem, distance, operator.cost);
        loop {
            let cost = match &self.stage {
                Stage::Initial => min_cost,
                Stage::Searched(shape) => min_cost + ANALYSIS_COST_PER_FILL * (shape.width as f64).powi(2),
                Stage::Analysed(shifted) => {
                    shifted.get_factor_cost()
                        + estimate_iteration_cost(problem, distance, shifted.get_solve_cost())
                }
                Stage::Factorised(_) | Stage::Closed => return None,
            };
            if max_cost <= cost {
                return None;
            }
            let next_stage = match std::mem::replace(&mut self.stage, Stage::Closed) {
                Stage::Initial => search_graph(matrix).map(Stage::Searched),
                Stage::Analysed(shifted) => return Some(shifted),
                _ => ShiftedMatrix::new(matrix, problem).map(Box::new).map(Stage::Analysed),
            };
            self.stage = next_stage.unwrap_or(Stage::Closed);
        }
    }
}

/// The cost of a whole Lanczos run, if `shift` is just below the spectrum. The passes grow with the depth of the graph,
/// and with the width of the spectrum relative to the mean diagonal entry.
fn predict_lanczos_cost(
    problem: &Problem,
    product_cost: f64,
    bounds: &EntryBounds,
    shift: f64,
    shape: GraphShape,
) -> f64 {
    let relative_width =
        (bounds.upper - shift) / (bounds.mean_diagonal - shift).max(SHIFT_MARGIN * bounds.norm);
    let panel_count = problem.k.div_ceil(WIDTH) as f64;
    let pass_count =
        PASSES_PER_LEVEL * shape.depth as f64 * relative_width.powf(2.0 / 3.0) * (2.0 + panel_count) / 3.0;
    let overhead = if problem.k == 1 { 0.0 } else { PASS_OVERHEADS[0] + PASS_OVERHEADS[1] * panel_count };
    pass_count * problem.order as f64 * (product_cost + overhead)
}

/// Most matrices without a negative Rayleigh quotient are semidefinite, up to the rounding of their entries.
fn get_semidefinite_shifts(problem: &Problem, norm: f64) -> [f64; 2] {
    [SHIFT_MARGIN, RESIDUAL_FLOOR * problem.epsilon()].map(|margin| -margin.max(SHIFT_MARGIN) * norm)
}

/// Factorises with the first of `shifts` that is below the spectrum, which positive pivots prove.
fn factorise_below<'a>(
    operator: &mut Operator,
    problem: &Problem,
    shifted: &mut ShiftedMatrix<'a>,
    mut shifts: Vec<f64>,
    norm: f64,
) -> Result<Option<Box<Inverse<'a>>>> {
    shifts.dedup();
    for shift in shifts {
        if let Some(factor) =
            shifted.factorise_ldlt(operator.scale.abs(), shift, &mut || operator.poll(problem.k))?
            && factor.is_positive_definite()
        {
            return Ok(Some(Box::new(Inverse::new(shifted, factor, shift, norm))));
        }
    }
    Ok(None)
}
