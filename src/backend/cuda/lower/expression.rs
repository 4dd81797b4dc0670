//! Compiles expressions for the kernels' accumulator machine.
//!
//! Scalar subexpressions become uniforms, which a block evaluates once, in f64, before any element.

use crate::backend::cuda::abi::{ExprInstruction, ExprOpcode, FIRST_RULE_SCALAR, Source};
use crate::ir::{Binary, Codes, Dim, Expr, ExprOp, Unary, View};

pub fn make_expr_instruction(opcode: ExprOpcode, source: Source, index: usize) -> ExprInstruction {
    ExprInstruction { constant: 0.0, index: index as u32, opcode, source }
}

enum Node {
    Leaf(ExprOp),
    Unary(Unary, Box<Node>),
    Binary(Binary, Box<[Node; 2]>),
}

impl Node {
    fn parse(expr: &Expr) -> Self {
        let mut stack = Vec::new();
        for &instruction in &expr.code {
            let mut pop = || stack.pop().expect("the code is in postfix order");
            let node = match instruction {
                ExprOp::Unary(op) => Self::Unary(op, Box::new(pop())),
                ExprOp::Binary(op) => {
                    let right = pop();
                    Self::Binary(op, Box::new([pop(), right]))
                }
                leaf => Self::Leaf(leaf),
            };
            stack.push(node);
        }
        stack.pop().expect("an expression has a result")
    }

    fn is_scalar(&self) -> bool {
        match self {
            Self::Leaf(leaf) => leaf.is_scalar_leaf(),
            Self::Unary(_, operand) => operand.is_scalar(),
            Self::Binary(_, operands) => operands.iter().all(Self::is_scalar),
        }
    }
}

/// The opcode for `accumulator op operand`, and the one for `operand op accumulator`.
fn get_binary_opcodes(op: Binary) -> [ExprOpcode; 2] {
    match op {
        Binary::Add => [ExprOpcode::Add; 2],
        Binary::Sub => [ExprOpcode::Sub, ExprOpcode::ReverseSub],
        Binary::Mul => [ExprOpcode::Mul; 2],
        Binary::Div => [ExprOpcode::Div, ExprOpcode::ReverseDiv],
        Binary::Min => [ExprOpcode::Min; 2],
        Binary::Max => [ExprOpcode::Max; 2],
        Binary::Pow => [ExprOpcode::Pow, ExprOpcode::ReversePow],
    }
}

fn get_unary_opcode(op: Unary) -> ExprOpcode {
    match op {
        Unary::Abs => ExprOpcode::Abs,
        Unary::Square => ExprOpcode::Square,
        Unary::Sqrt => ExprOpcode::Sqrt,
        Unary::IsPositive => ExprOpcode::IsPositive,
        Unary::Flush => ExprOpcode::Flush,
    }
}

/// The maximum number of values that `code` keeps on the stack.
pub fn compute_stack_depth(code: &[ExprInstruction]) -> usize {
    let depths = code.iter().scan(0, |depth, instruction| {
        *depth += usize::from(instruction.opcode == ExprOpcode::Push);
        *depth -= usize::from(instruction.source == Source::Stack);
        Some(*depth)
    });
    depths.max().unwrap_or(0)
}

/// Compiles the expressions of one sweep, which share their operands and uniforms.
#[derive(Default)]
pub struct Compiler {
    /// The index that the first of `operands` will have in the stage.
    pub first_operand: usize,
    pub operands: Vec<View>,
    /// The code of each uniform.
    pub uniforms: Vec<Vec<ExprInstruction>>,
}

/// What applies to all of one expression.
#[derive(Clone, Copy, Default)]
struct EmitOptions {
    has_uniforms: bool,
    /// Whether to multiply by a uniform's reciprocal in place of dividing by it.
    uses_reciprocals: bool,
    row_offset: usize,
}

impl Compiler {
    /// Code that leaves the result in the accumulator. `row_offset` is its first global row. `is_rounded` says that the
    /// expression is in f64 only for its range, so that an error of one more unit in the last place is harmless.
    pub fn compile(&mut self, expr: &Expr, row_offset: usize, is_rounded: bool) -> Vec<ExprInstruction> {
        let options = EmitOptions {
            has_uniforms: (expr.rows, expr.columns) != (Dim::ONE, Dim::ONE),
            uses_reciprocals: is_rounded,
            row_offset,
        };
        let mut code = Vec::new();
        self.emit(&Node::parse(expr), ExprOpcode::Set, options, &mut code);
        code
    }

    /// The index of `view` among the stage's operands, with a stride of 0 along each side that is broadcast.
    pub fn add_operand(&mut self, mut view: View) -> usize {
        view.row_stride *= usize::from(view.rows != Dim::ONE);
        view.column_stride *= usize::from(view.columns != Dim::ONE);
        self.first_operand + intern(&mut self.operands, view)
    }

    pub fn make_code_access(&mut self, opcode: ExprOpcode, source: Source, codes: Codes) -> ExprInstruction {
        let instruction = make_expr_instruction(opcode, source, self.add_operand(codes.words));
        ExprInstruction { constant: codes.bit_count as f64, ..instruction }
    }

    /// `load` is `Set`, or `Push` if the accumulator holds a value that is still needed.
    fn emit(&mut self, node: &Node, load: ExprOpcode, options: EmitOptions, code: &mut Vec<ExprInstruction>) {
        let is_direct =
            |node: &Node| matches!(node, Node::Leaf(_)) || options.has_uniforms && node.is_scalar();
        match node {
            Node::Unary(op, operand) if !is_direct(node) => {
                self.emit(operand, load, options, code);
                code.push(make_expr_instruction(get_unary_opcode(*op), Source::Constant, 0));
            }
            Node::Binary(op, operands) if !is_direct(node) => {
                let [left, right] = &**operands;
                let [forward, reversed] = get_binary_opcodes(*op);
                if *op == Binary::Div && options.has_uniforms && options.uses_reciprocals && right.is_scalar()
                {
                    self.emit(left, load, options, code);
                    let reciprocal = make_expr_instruction(ExprOpcode::ReverseDiv, Source::Constant, 0);
                    let index =
                        self.add_uniform(right, Some(ExprInstruction { constant: 1.0, ..reciprocal }));
                    code.push(make_expr_instruction(ExprOpcode::Mul, Source::Uniform, index));
                } else if is_direct(right) {
                    self.emit(left, load, options, code);
                    code.push(self.make_direct(forward, right, options));
                } else if is_direct(left) {
                    self.emit(right, load, options, code);
                    code.push(self.make_direct(reversed, left, options));
                } else {
                    self.emit(left, load, options, code);
                    self.emit(right, ExprOpcode::Push, options, code);
                    code.push(make_expr_instruction(reversed, Source::Stack, 0));
                }
            }
            _ => code.push(self.make_direct(load, node, options)),
        }
    }

    fn add_uniform(&mut self, node: &Node, last: Option<ExprInstruction>) -> usize {
        let mut code = Vec::new();
        self.emit(node, ExprOpcode::Set, EmitOptions::default(), &mut code);
        code.extend(last);
        intern(&mut self.uniforms, code)
    }

    /// An instruction whose operand is a leaf or a uniform.
    fn make_direct(&mut self, opcode: ExprOpcode, node: &Node, options: EmitOptions) -> ExprInstruction {
        let make = |source, index| make_expr_instruction(opcode, source, index);
        match *node {
            Node::Leaf(ExprOp::Constant(constant)) => {
                ExprInstruction { constant, ..make(Source::Constant, 0) }
            }
            Node::Leaf(ExprOp::Input(input)) => make(Source::Input, input as usize),
            Node::Leaf(ExprOp::Load(view)) if !(options.has_uniforms && view.is_scalar()) => {
                make(Source::Operand, self.add_operand(view))
            }
            Node::Leaf(ExprOp::RuleScalar(scalar)) => {
                make(Source::Input, FIRST_RULE_SCALAR + scalar as usize)
            }
            Node::Leaf(ExprOp::Decode(codes)) => self.make_code_access(opcode, Source::Codes, codes),
            Node::Leaf(ExprOp::Gradient) => make(Source::Gradient, 0),
            Node::Leaf(ExprOp::Weights) => make(Source::Weights, 0),
            Node::Leaf(ExprOp::Gaussian { stream, fresh }) => {
                let source = if fresh { Source::FreshGaussian } else { Source::Gaussian };
                ExprInstruction { constant: options.row_offset as f64, ..make(source, stream as usize) }
            }
            _ => make(Source::Uniform, self.add_uniform(node, None)),
        }
    }
}

/// The index of `item` in `items`, to which it is added if it is new.
fn intern<T: PartialEq>(items: &mut Vec<T>, item: T) -> usize {
    items.iter().position(|known| *known == item).unwrap_or_else(|| {
        items.push(item);
        items.len() - 1
    })
}
