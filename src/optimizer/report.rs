//! The statistics and the options of an optimizer.

use std::fmt;

use super::Optimizer;
use crate::error::Result;
use crate::options::{OptionValue, Role, Rule, Scope, format_options};

/// Statistics of a whole optimizer. The sizes are known before anything is allocated.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Report {
    /// Calls that were applied.
    pub steps_applied: u64,
    /// Calls that were skipped.
    pub steps_skipped: u64,
    /// The norm of the last call's gradients, after the multiplier and before clipping.
    pub grad_norm: f64,
    /// The size of all state arrays.
    pub state_bytes: usize,
    /// The working memory of a step.
    pub scratch_bytes: usize,
    /// The batches in which a step runs its shards: the value that `shard_batches` resolves to, or 1 without shards.
    pub shard_batch_count: usize,
    /// By id.
    pub params: Vec<ParamReport>,
}

/// Statistics of one parameter.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ParamReport {
    /// As registered.
    pub name: String,
    /// As registered.
    pub shape: Vec<usize>,
    /// Its group.
    pub group: usize,
    /// The rule in force. Vectors get AdamW under every matrix rule, as do matrices too narrow for `rank=auto`.
    pub rule: Rule,
    /// Its role in the model. `None` for a vector or a scalar.
    pub role: Option<Role>,
    /// The number of matrices that it is viewed as, their rows and their columns.
    pub matrices: [usize; 3],
    /// Columns of the left and the right basis; 0 for a side without one.
    pub ranks: [usize; 2],
    /// The size of its state arrays.
    pub state_bytes: usize,
    /// The root mean square of its last update, before the learning rate and without decoupled decay.
    pub update_rms: f64,
    /// For the CLEAN rules: the fraction of the last gradient's squared norm that is in the bases.
    pub captured: Option<f64>,
}

impl Optimizer {
    /// Like [`Self::report`], but it fails if there is no memory for the report and its text.
    pub fn try_report(&self) -> Result<Report> {
        self.plan.ensure_headroom_per_param("the report")?;
        Ok(self.report())
    }

    /// The current statistics. Its `Display` is a table.
    pub fn report(&self) -> Report {
        let stats = self.backend.get_step_stats();
        let params: Vec<_> = (0..self.plan.params.len()).map(|id| self.build_param_report(id)).collect();
        Report {
            steps_applied: stats.applied_count,
            steps_skipped: stats.skipped_count,
            grad_norm: stats.norm,
            state_bytes: params.iter().fold(0, |sum, param| sum.saturating_add(param.state_bytes)),
            scratch_bytes: self.backend.count_scratch_bytes(&self.plan),
            shard_batch_count: self.plan.get_batch_count(),
            params,
        }
    }

    fn build_param_report(&self, id: usize) -> ParamReport {
        let param = &self.plan.params[id];
        let stats = self.backend.get_param_stats(id);
        let program = &self.plan.programs[param.program];
        ParamReport {
            name: param.param.name.clone(),
            shape: param.param.shape.clone(),
            group: param.param.group,
            rule: param.rule,
            role: param.role,
            matrices: param.param.matrices(),
            ranks: program.ranks,
            state_bytes: param.state.iter().fold(0, |sum, array| sum.saturating_add(array.bytes())),
            update_rms: (stats.update_squared_norm / param.elements().max(1) as f64).sqrt(),
            captured: program.reports_captured_fraction.then_some(stats.captured_fraction),
        }
    }

    /// [`Self::list_options`] as text that [`Self::set`] accepts.
    pub fn options(&self, group: usize) -> Result<String> {
        Ok(format_options(self.list_options(group)?))
    }

    /// Every option of a group with the value in force. Those of group 0 include the optimizer's, except for the
    /// ones that are fixed at creation.
    pub fn list_options(&self, group: usize) -> Result<Vec<(&'static str, OptionValue)>> {
        self.get_group(group)?;
        Ok(self.overrides[group].list(Scope::get_mutable(group)).collect())
    }

    /// The value in force of the option `name`, which belongs to `group` or to the optimizer.
    pub fn get_option(&self, group: usize, name: &str) -> Result<OptionValue> {
        self.get_group(group)?;
        self.overrides[group].get(name, &self.overrides[0])
    }
}

impl ParamReport {
    fn format_cells(&self) -> [String; 10] {
        let format_shape = |lens: &[usize]| lens.iter().map(usize::to_string).collect::<Vec<_>>().join("x");
        let [stack, rows, columns] = self.matrices;
        [
            // Escaped, so that a name cannot break the table or emit terminal escape sequences.
            self.name.escape_debug().to_string(),
            if self.shape.is_empty() { "scalar".into() } else { format_shape(&self.shape) },
            self.group.to_string(),
            self.rule.to_string(),
            match stack {
                _ if self.rule.is_elementwise() => "-".into(),
                1 => format!("{rows}x{columns}"),
                _ => format!("{stack} of {rows}x{columns}"),
            },
            if self.ranks == [0, 0] { "-".into() } else { format!("{},{}", self.ranks[0], self.ranks[1]) },
            self.state_bytes.to_string(),
            format!("{:.3}", self.update_rms),
            self.captured.map_or("-".into(), |fraction| format!("{:.0}%", 100.0 * fraction)),
            self.role.map_or("-", Role::name).into(),
        ]
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let header = [
            "parameter",
            "shape",
            "group",
            "rule",
            "seen as",
            "ranks",
            "state bytes",
            "update rms",
            "captured",
            "role",
        ];
        let rows: Vec<_> = [header.map(String::from)]
            .into_iter()
            .chain(self.params.iter().map(ParamReport::format_cells))
            .collect();
        let widths: [usize; 10] = std::array::from_fn(|column| {
            rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0)
        });
        for row in &rows {
            let cells: Vec<_> =
                row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}")).collect();
            writeln!(f, "{}", cells.join("  ").trim_end())?;
        }
        writeln!(f, "state: {} bytes; scratch: {} bytes", self.state_bytes, self.scratch_bytes)?;
        writeln!(
            f,
            "steps: {} applied, {} skipped; last gradient norm: {:.4e}",
            self.steps_applied, self.steps_skipped, self.grad_norm
        )
    }
}
