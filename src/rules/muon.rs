//! Muon, as `torch.optim.Muon` with `adjust_lr_fn="match_rms_adamw"`, but in the compute dtype.
//!
//! ```text
//! M ← M + (1 − β₁)(G − M)        D = G + β₁(M − G), or M without `nesterov`
//! X = D / max(‖D‖, eps)          `ns_steps` times: A = XXᵀ, X ← (a + bA + cA²) X
//! W ← (1 − lr·decay) W − lr · 0.2 √max(m, n) · X
//! ```
//!
//! A is formed on the shorter side. Where that is much shorter, several iterations run on A alone. Shards
//! gather the shorter side, and sum A along the longer one.
//! Scratch: two matrices of the gradient's size, and up to four of A's.

use super::newton_schulz::{compute_factor, split_iterations};
use super::quantized::StoredMatrix;
use super::subspace::Orientation;
use crate::ir::{Builder, Input, Math, View};
use crate::options::RuleConfig;

pub fn build_step(ir: &mut Builder, config: RuleConfig) {
    let stored = StoredMatrix::declare(ir, "momentum", config.momentum_bits);
    let gradient = ir.eval(ir.load_gradient().clamp_abs(super::get_sum_limit(ir)));
    let momentum =
        if let StoredMatrix::Exact(momentum) = stored { momentum } else { ir.eval(stored.load(ir)) };
    ir.lerp_assign(momentum, gradient, 1.0 - Input::Beta1);
    if let StoredMatrix::Quantized { .. } = stored {
        stored.store(ir, momentum, momentum.to_f64().square());
    }
    let direction = if config.nesterov { ir.lerp_assign(gradient, momentum, Input::Beta1) } else { momentum };
    let squared_norm = ir.reduce_sum(direction.to_f64().square());

    // The iteration damps its own errors: PyTorch runs it in bf16. Its matrices have norms below a³ ≈ 41.
    ir.allow_tf32();
    let x = ir.allow_f16(|ir| {
        let x = ir.eval(direction.to_f64() / squared_norm.sqrt().max(Input::Eps));
        orthogonalize(ir, x, config.ns_steps)
    });
    let [row_count, column_count] = ir.get_global_shape();
    ir.apply_update(x * (0.2 * (row_count.max(column_count) as f64).sqrt()));
}

fn orthogonalize(ir: &mut Builder, x: View, iteration_count: usize) -> View {
    let [row_count, column_count] = ir.get_global_shape();
    let [short, long] = [row_count.min(column_count), row_count.max(column_count)];
    let orientation = Orientation { is_wide: row_count == short };
    // Iterating on A alone saves nothing for a matrix that is nearly square.
    let runs: Vec<usize> = if 2 * long >= 3 * short {
        split_iterations(iteration_count).collect()
    } else {
        vec![1; iteration_count]
    };
    let iterate = |ir: &mut Builder, x| {
        runs.into_iter().fold(x, |x, iteration_count| {
            let gram = orientation.compute_gram(ir, x);
            let square = ir.matmul_symmetric(gram, gram);
            let factor = compute_factor(ir, gram, square, iteration_count);
            orientation.multiply(ir, x, factor)
        })
    };
    let short_side = orientation.get_short_side();
    if ir.is_split(short_side) { ir.map_gathered(x, short_side, iterate) } else { iterate(ir, x) }
}
