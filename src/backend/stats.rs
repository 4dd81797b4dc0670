//! The results of a step: skip reasons and statistics.

use super::context::StepContext;
use crate::dtype::Dtype;
use crate::error::{Result, error};
use crate::plan::{ParamPlan, Plan};

/// Why a step was skipped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SkipReason {
    /// This parameter's gradient holds a NaN or an infinity.
    NonFinite(usize),
    /// This parameter's gradient is too large for its precision.
    Huge(usize),
    /// The hyperparameters on the device for this parameter's group are out of range.
    Hyperparameters(usize),
    /// Another process found such a gradient.
    Elsewhere,
    /// The counts changed although [`super::DeviceArgs::state_unchanged`] was set.
    CountsChanged,
    /// This state array of this parameter holds a NaN or an infinity.
    State { id: usize, array: usize },
    /// Another process found such an array.
    StateElsewhere,
}

impl SkipReason {
    /// `location` has the parameter's id in its high half, and the array's index in its low half.
    pub(super) fn from_state_location(location: u64) -> Self {
        Self::State { id: (location >> 32) as usize, array: location as u32 as usize }
    }

    pub fn describe(self, plan: &Plan) -> String {
        let name = |id: usize| &plan.params[id].param.name;
        match self {
            Self::NonFinite(id) => format!("the gradient of parameter {:?} is not finite", name(id)),
            Self::Huge(id) => {
                format!("the gradient of parameter {:?} is too large for its precision", name(id))
            }
            Self::Hyperparameters(id) => format!(
                "the numbers on the device for parameter {:?} are out of range, or its decay has no weights",
                name(id)
            ),
            Self::Elsewhere => "a gradient in another process is not finite".into(),
            Self::CountsChanged => {
                "a parameter's state array \"counts\" was modified, although the step's state_unchanged was 1"
                    .into()
            }
            Self::State { id, array } => format!(
                "state array {:?} of parameter {:?} is not finite: it holds a NaN or an infinity",
                plan.params[id].state[array].name,
                name(id)
            ),
            Self::StateElsewhere => "a state array in another process is not finite".into(),
        }
    }
}

/// The maximum squared norm of a gradient. No f32 gradient reaches it without a multiplier, and the rules
/// stay finite below it.
pub(super) fn get_squared_norm_limit(param: &ParamPlan) -> f64 {
    if param.param.dtype == Dtype::F64 { 1e280 } else { 1e92 }
}

/// The results of the steps so far.
#[derive(Clone, Copy, Debug, Default)]
pub struct StepStats {
    pub applied_count: u64,
    pub skipped_count: u64,
    /// Of the last step's gradients, after the multiplier and before clipping.
    pub norm: f64,
    /// Set if the last step was skipped.
    pub skip_reason: Option<SkipReason>,
    /// The maximum skip count in any history that the last step extended.
    pub recent_skip_count: u64,
}

impl StepStats {
    /// Fails if the last step was skipped for a reason that does not allow the run to continue.
    pub(super) fn check_skip_reason(&self, step: &StepContext) -> Result<()> {
        let is_fatal = |skip_reason: &SkipReason| {
            step.options.fails_on_nonfinite
                || matches!(skip_reason, SkipReason::State { .. } | SkipReason::StateElsewhere)
        };
        self.skip_reason
            .filter(is_fatal)
            .map_or(Ok(()), |skip_reason| Err(error!(NonFinite, "{}", skip_reason.describe(step.plan))))
    }
}

/// Statistics of a parameter's last applied step.
#[derive(Clone, Copy, Debug, Default)]
pub struct ParamStats {
    pub update_squared_norm: f64,
    /// The mean over its matrices.
    pub captured_fraction: f64,
}
