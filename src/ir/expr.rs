//! Elementwise expressions, with vectors and scalars broadcast as in NumPy.

use std::ops::{Add, Div, Mul, Sub};

use bytemuck_derive::NoUninit;

use super::{Dim, View};
use crate::dtype::Dtype;
use crate::options::RuleScalar;

/// A scalar that a step supplies.
#[derive(Clone, Copy, Debug, PartialEq, NoUninit)]
#[repr(u32)]
pub enum Input {
    Lr,
    Beta1,
    Beta2,
    Eps,
    WeightDecay,
    /// `grad_multiplier` times the clipping factor.
    Multiplier,
    /// Steps applied to the parameter, this one included.
    Step,
}

pub const INPUT_COUNT: usize = 7;
const _: () = assert!(Input::Step as usize + 1 == INPUT_COUNT);

#[derive(Clone, Copy, Debug, PartialEq, NoUninit)]
#[repr(u32)]
pub enum Binary {
    Add,
    Sub,
    Mul,
    Div,
    Min,
    Max,
    Pow,
}

#[derive(Clone, Copy, Debug, PartialEq, NoUninit)]
#[repr(u32)]
pub enum Unary {
    Square,
    Sqrt,
    /// 1 above zero, else 0.
    IsPositive,
    /// Zero for a magnitude up to [`FLUSH_THRESHOLD`], so that a decaying number never becomes subnormal.
    Flush,
}

impl Binary {
    #[inline]
    pub fn apply(self, a: f64, b: f64) -> f64 {
        match self {
            Self::Add => a + b,
            Self::Sub => a - b,
            Self::Mul => a * b,
            Self::Div => a / b,
            Self::Min => a.min(b),
            Self::Max => a.max(b),
            Self::Pow => a.powf(b),
        }
    }
}

/// See [`Unary::Flush`].
pub const FLUSH_THRESHOLD: f64 = 1e-30;

impl Unary {
    #[inline]
    pub fn apply(self, x: f64) -> f64 {
        match self {
            Self::Square => x * x,
            Self::Sqrt => x.sqrt(),
            Self::IsPositive => f64::from(x > 0.0),
            Self::Flush => {
                if x.abs() > FLUSH_THRESHOLD {
                    x
                } else {
                    0.0
                }
            }
        }
    }
}

/// One instruction of a stack machine.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ExprOp {
    Constant(f64),
    Input(Input),
    RuleScalar(RuleScalar),
    Load(View),
    /// The gradient as the caller gave it, before [`Input::Multiplier`].
    Gradient,
    /// The weights before this step.
    Weights,
    /// Standard normal numbers, keyed by seed, parameter, `stream`, global position and, if `fresh`, step.
    Gaussian {
        stream: u32,
        fresh: bool,
    },
    Unary(Unary),
    Binary(Binary),
}

impl ExprOp {
    /// The number of operands that it pops. It always pushes one result.
    pub fn get_arity(&self) -> usize {
        match self {
            Self::Binary(_) => 2,
            Self::Unary(_) => 1,
            _ => 0,
        }
    }

    /// Whether it pushes a scalar without popping anything.
    pub fn is_scalar_leaf(&self) -> bool {
        match self {
            Self::Load(view) => view.is_scalar(),
            _ => matches!(self, Self::Constant(_) | Self::Input(_) | Self::RuleScalar(_)),
        }
    }
}

/// An expression in postfix order. Arithmetic between scalars is always in f64.
#[derive(Clone, Debug)]
pub struct Expr {
    pub code: Vec<ExprOp>,
    pub rows: Dim,
    pub columns: Dim,
    /// Whether the rest is in f64 too, whatever the compute dtype.
    pub is_f64: bool,
}

/// The most operands that an expression may have on its stack.
pub const MAX_STACK_DEPTH: usize = 8;

impl Expr {
    pub(super) fn leaf(op: ExprOp, rows: Dim, columns: Dim) -> Self {
        Self { code: vec![op], rows, columns, is_f64: false }
    }

    pub fn get_views(&self) -> impl Iterator<Item = View> {
        self.code.iter().filter_map(|op| match op {
            ExprOp::Load(view) => Some(*view),
            _ => None,
        })
    }
}

pub(super) fn broadcast(a: Dim, b: Dim) -> Dim {
    assert!(a == b || a == Dim::ONE || b == Dim::ONE, "{a:?} does not broadcast with {b:?}");
    if a == Dim::ONE { b } else { a }
}

impl From<f64> for Expr {
    fn from(x: f64) -> Self {
        Self::leaf(ExprOp::Constant(x), Dim::ONE, Dim::ONE)
    }
}

impl From<Input> for Expr {
    fn from(input: Input) -> Self {
        Self::leaf(ExprOp::Input(input), Dim::ONE, Dim::ONE)
    }
}

impl From<RuleScalar> for Expr {
    fn from(scalar: RuleScalar) -> Self {
        Self::leaf(ExprOp::RuleScalar(scalar), Dim::ONE, Dim::ONE)
    }
}

impl From<View> for Expr {
    fn from(view: View) -> Self {
        let is_f64 = view.dtype == Dtype::F64 && !view.is_scalar();
        Self { is_f64, ..Self::leaf(ExprOp::Load(view), view.rows, view.columns) }
    }
}

/// The functions that expressions can call.
pub trait Math: Into<Expr> {
    fn unary(self, op: Unary) -> Expr {
        let mut expr = self.into();
        expr.code.push(ExprOp::Unary(op));
        expr
    }

    fn binary(self, op: Binary, other: impl Into<Expr>) -> Expr {
        let mut expr = self.into();
        let other = other.into();
        expr.code.extend(other.code);
        expr.code.push(ExprOp::Binary(op));
        let rows = broadcast(expr.rows, other.rows);
        let columns = broadcast(expr.columns, other.columns);
        Expr { code: expr.code, rows, columns, is_f64: expr.is_f64 || other.is_f64 }
    }

    fn square(self) -> Expr {
        self.unary(Unary::Square)
    }

    fn sqrt(self) -> Expr {
        self.unary(Unary::Sqrt)
    }

    fn heaviside(self) -> Expr {
        self.unary(Unary::IsPositive)
    }

    fn flush(self) -> Expr {
        self.unary(Unary::Flush)
    }

    fn max(self, lower: impl Into<Expr>) -> Expr {
        self.binary(Binary::Max, lower)
    }

    fn min(self, upper: impl Into<Expr>) -> Expr {
        self.binary(Binary::Min, upper)
    }

    fn clamp_abs(self, limit: f64) -> Expr {
        self.max(-limit).min(limit)
    }

    fn pow(self, exponent: impl Into<Expr>) -> Expr {
        self.binary(Binary::Pow, exponent)
    }

    /// The same expression, evaluated in f64.
    fn to_f64(self) -> Expr {
        Expr { is_f64: true, ..self.into() }
    }
}

macro_rules! operators {
    ($($type:ty),*) => {$(
        impl Math for $type {}
        operators!($type: Add add, Sub sub, Mul mul, Div div);
    )*};
    ($type:ty: $($op:ident $method:ident),*) => {$(
        impl<R: Into<Expr>> $op<R> for $type {
            type Output = Expr;
            fn $method(self, other: R) -> Expr {
                self.binary(Binary::$op, other)
            }
        }
        impl $op<$type> for f64 {
            type Output = Expr;
            fn $method(self, other: $type) -> Expr {
                Expr::from(self).binary(Binary::$op, other)
            }
        }
    )*};
}
operators!(Expr, View, Input, RuleScalar);
