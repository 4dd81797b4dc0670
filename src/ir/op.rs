//! The operations of a program.

use super::{Codes, Expr, View};
use crate::options::RuleScalar;

/// The gradient with each row and each column scaled: X = G ∘ (rows · columnsᵀ). It is never stored.
#[derive(Clone, Copy, Debug)]
pub struct ScaledGradient {
    pub rows: View,
    pub columns: View,
}

/// A thin factor to multiply X by, and the destination of the product.
#[derive(Clone, Copy, Debug)]
pub struct Projection {
    pub factor: View,
    pub product: View,
}

/// The destination of an expression's results.
#[derive(Clone, Copy, Debug)]
pub enum Sink {
    Store(View),
    /// The expression is in units of the grid spacing.
    Encode(Codes),
    /// The sum of each row and of each column, as f64 vectors.
    RowAndColumnSums {
        rows: Option<View>,
        columns: View,
    },
    /// The sum of all elements, as an f64 scalar.
    ReduceSum(View),
    /// W ← (1 − lr·decay) W − lr·expression, without the decay unless it `decays`. The expression's sum of
    /// squares goes to `squared_norm`, an f64 scalar.
    ApplyUpdate {
        squared_norm: View,
        decays: bool,
    },
}

/// One pass over the gradient for up to two products with it.
#[derive(Clone, Copy, Debug)]
pub struct Project {
    pub x: ScaledGradient,
    /// X · factor, with a row for each row of X.
    pub onto_rows: Option<Projection>,
    /// Xᵀ · factor, with a row for each column of X.
    pub onto_columns: Option<Projection>,
    /// ‖X‖², as an f64 scalar.
    pub squared_norm: View,
}

/// The part of an [`Update`] that reads the gradient.
#[derive(Clone, Copy, Debug)]
pub struct GradientTerm {
    pub x: ScaledGradient,
    /// A scalar in the compute dtype. U is 0 wherever |G| does not exceed it.
    pub threshold: View,
}

/// One pass over the weights: W ← (1 − lr·decay) W − lr·U, where
/// U = clamp(X + (Σ left · rightᵀ) ∘ (row_gain · column_gainᵀ), ±limit).
#[derive(Clone, Debug)]
pub struct Update {
    pub gradient: Option<GradientTerm>,
    /// One or two pairs of a left factor, (m, k), and a right one, (n, k).
    pub terms: Vec<(View, View)>,
    /// Row and column gains. `None` means ones.
    pub gains: Option<(View, View)>,
    pub limit: f64,
    /// An f64 scalar that multiplies lr, in the decay too. `None` means 1.
    pub lr_scale: Option<View>,
}

/// product ← base + sign · left · right, or left · right if there is no base.
#[derive(Clone, Copy, Debug)]
pub struct MatMul {
    pub product: View,
    pub base: Option<View>,
    pub sign: f64,
    pub left: View,
    pub right: View,
    /// Whether the result is known to be symmetric, so that a backend may compute half of it.
    pub is_symmetric: bool,
    pub batch: Batch,
}

/// Repeats a product on further blocks of the same arrays.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Batch {
    pub count: usize,
    /// The elements from each block to the next in the product, the left factor and the right factor.
    pub strides: [usize; 3],
}

impl Batch {
    pub const SINGLE: Self = Self { count: 1, strides: [0; 3] };
}

impl MatMul {
    /// product ← left · right.
    pub fn new(product: View, left: View, right: View) -> Self {
        Self { product, base: None, sign: 1.0, left, right, is_symmetric: false, batch: Batch::SINGLE }
    }

    /// The product, the left factor and the right factor of one member of the batch.
    pub fn get_blocks(&self, index: usize) -> [View; 3] {
        let mut blocks = [self.product, self.left, self.right];
        blocks.iter_mut().zip(self.batch.strides).for_each(|(block, stride)| block.offset += index * stride);
        blocks
    }
}

/// Moments and weights updated in one elementwise pass.
#[derive(Clone, Copy, Debug)]
pub enum FusedUpdate {
    /// Adam's moments, without bias correction, and its step with decoupled decay. `lr_scale` is as in [`Update`].
    Adam { mean: View, variance: View, gradient_limit: f64, lr_scale: Option<View> },
    /// Heavy-ball momentum, with the decay added to the gradient.
    Momentum { velocity: View, dampening: RuleScalar, nesterov: bool, limit: f64 },
}

/// Sums, over other shards of the matrix, arrays that so far hold sums over local elements.
#[derive(Clone, Debug)]
pub struct AllReduce {
    pub sums: Vec<View>,
    /// The union of the mesh axes that divide the sides that it sums along.
    pub mesh_axes: u32,
}

/// A fused pass over a full-size tensor, or a dense operation on a program's arrays.
#[derive(Clone, Debug)]
pub enum Op {
    Elementwise(Expr, Sink),
    MatMul(MatMul),
    Project(Project),
    Update(Update),
    FusedUpdate(FusedUpdate),
    /// The eigenpairs of a symmetric matrix, largest first, in the precision of `vectors`.
    Eigen {
        matrix: View,
        values: View,
        vectors: View,
    },
    /// The Q of a square matrix's QR factorization.
    Qr {
        matrix: View,
        q: View,
    },
    /// The columns of `source` in the order of descending `keys`; ties keep their order.
    SortColumns {
        source: View,
        keys: View,
        sorted: View,
    },
    AllReduce(AllReduce),
}

impl Op {
    /// The views that it reads.
    pub fn get_inputs(&self) -> Vec<View> {
        match self {
            Self::Elementwise(expr, _) => expr.get_views().collect(),
            Self::MatMul(op) => [op.left, op.right].into_iter().chain(op.base).collect(),
            Self::Project(op) => {
                let sides = op.onto_rows.into_iter().chain(op.onto_columns);
                sides.map(|side| side.factor).chain([op.x.rows, op.x.columns]).collect()
            }
            Self::Update(op) => {
                let pairs = op.terms.iter().copied().chain(op.gains).flat_map(<[View; 2]>::from);
                let scales =
                    op.gradient.iter().flat_map(|term| [term.x.rows, term.x.columns, term.threshold]);
                pairs.chain(scales).chain(op.lr_scale).collect()
            }
            Self::Eigen { matrix, .. } | Self::Qr { matrix, .. } => vec![*matrix],
            Self::SortColumns { source, keys, .. } => vec![*source, *keys],
            Self::FusedUpdate(FusedUpdate::Adam { mean, variance, lr_scale, .. }) => {
                [*mean, *variance].into_iter().chain(*lr_scale).collect()
            }
            Self::FusedUpdate(_) | Self::AllReduce(_) => self.get_outputs(),
        }
    }

    /// The views that it writes.
    pub fn get_outputs(&self) -> Vec<View> {
        match *self {
            Self::Elementwise(_, Sink::RowAndColumnSums { rows, columns }) => {
                rows.into_iter().chain([columns]).collect()
            }
            Self::Elementwise(_, Sink::Store(output) | Sink::ReduceSum(output))
            | Self::Elementwise(_, Sink::ApplyUpdate { squared_norm: output, .. })
            | Self::Elementwise(_, Sink::Encode(Codes { words: output, .. }))
            | Self::MatMul(MatMul { product: output, .. })
            | Self::FusedUpdate(FusedUpdate::Momentum { velocity: output, .. })
            | Self::Qr { q: output, .. }
            | Self::SortColumns { sorted: output, .. } => vec![output],
            Self::Project(op) => {
                let sides = op.onto_rows.into_iter().chain(op.onto_columns);
                sides.map(|side| side.product).chain([op.squared_norm]).collect()
            }
            Self::Update(_) => vec![],
            Self::FusedUpdate(FusedUpdate::Adam { mean, variance, .. }) => vec![mean, variance],
            Self::Eigen { values, vectors, .. } => vec![values, vectors],
            Self::AllReduce(ref op) => op.sums.clone(),
        }
    }
}
