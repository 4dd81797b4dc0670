//! Writes operations as the CUDA C++ of one loop, in terms of the streams of `kernels/loop.cuh`.
//!
//! A matrix that the loop computes stays in registers. It is stored once, and only if something reads it afterwards.

use std::ops::Range;

use super::LoopOperand;
use crate::backend::cuda::abi::FIRST_RULE_SCALAR;
use crate::backend::cuda::lower::Target;
use crate::dtype::Dtype;
use crate::ir::{Binary, Dim, Expr, ExprOp, MatMul, Op, Program, Sink, Storage, Unary, View};

#[derive(Default)]
pub struct LoopSource {
    /// The body of a C++ struct.
    pub text: String,
    pub shape: [usize; 2],
    pub operands: Vec<LoopOperand>,
    /// The numbers that `text` reads, which may depend on the shape.
    pub constants: Vec<f64>,
    pub product_depth: usize,
    pub decays: bool,
}

/// A C++ expression.
#[derive(Clone)]
struct Value {
    text: String,
    /// Whether it is a double that all elements share.
    is_scalar: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum LoopKind {
    Wide { tf32: bool },
    Thin,
}

/// Part of what a lane does for its 16 elements.
enum Statement {
    ForEachElement(String),
    Once(String),
}

struct Generator<'a> {
    program: &'a Program,
    /// Indices in [`Program::ops`].
    ops: &'a [usize],
    kind: LoopKind,
    source: LoopSource,
    /// The statements before the loop.
    declarations: Vec<String>,
    statements: Vec<Statement>,
    stream_count: usize,
    product_count: usize,
    /// The element of each input that has a stream, and of each matrix that the loop has computed.
    elements: Vec<(ExprOp, String)>,
    computed: Vec<View>,
    /// A bit for each operand that is a matrix in the state, whose alignment is the caller's choice.
    state_matrices: u32,
    writes_weights: bool,
    stores_f32: bool,
}

impl LoopSource {
    pub fn generate_wide(program: &Program, ops: Range<usize>, shape: [usize; 2], target: Target) -> Self {
        let kind = LoopKind::Wide { tf32: target.uses_tf32(program) };
        Self::generate(program, &Vec::from_iter(ops), shape, kind)
    }

    pub fn generate_thin(program: &Program, ops: &[usize], shape: [usize; 2]) -> Self {
        Self::generate(program, ops, shape, LoopKind::Thin)
    }

    fn generate(program: &Program, ops: &[usize], shape: [usize; 2], kind: LoopKind) -> Self {
        let mut generator = Generator {
            program,
            ops,
            kind,
            source: Self { shape, ..Self::default() },
            declarations: Vec::new(),
            statements: Vec::new(),
            stream_count: 0,
            product_count: 0,
            elements: Vec::new(),
            computed: Vec::new(),
            state_matrices: 0,
            writes_weights: false,
            stores_f32: false,
        };
        for &index in ops {
            match &program.ops[index].1 {
                Op::Elementwise(expr, sink) => generator.add_expression(expr, *sink),
                Op::MatMul(op) => generator.add_product(op),
                _ => unreachable!("a loop holds expressions and products"),
            }
        }
        generator.store_results();
        generator.finish()
    }
}

fn get_element_type(dtype: Dtype) -> &'static str {
    match dtype {
        Dtype::F64 => "double",
        Dtype::F32 => "float",
        _ => "uint16_t",
    }
}

fn format_unary(op: Unary, x: &str) -> String {
    let function = match op {
        Unary::Abs => "fabs",
        Unary::Square => "square",
        Unary::Sqrt => "sqrt",
        Unary::IsPositive => "heaviside",
        Unary::Flush => "flush",
    };
    format!("{function}({x})")
}

fn format_binary(op: Binary, x: &str, y: &str) -> String {
    match op {
        Binary::Add => format!("({x} + {y})"),
        Binary::Sub => format!("({x} - {y})"),
        Binary::Mul => format!("({x} * {y})"),
        Binary::Div => format!("({x} / {y})"),
        Binary::Min => format!("fmin({x}, {y})"),
        Binary::Max => format!("fmax({x}, {y})"),
        Binary::Pow => unreachable!("a loop has no powers"),
    }
}

impl Generator<'_> {
    fn add_operand(&mut self, operand: LoopOperand) -> usize {
        self.source.operands.push(operand);
        self.source.operands.len() - 1
    }

    fn add_constant(&mut self, constant: f64) -> String {
        self.source.constants.push(constant);
        format!("context.get_constant({})", self.source.constants.len() - 1)
    }

    /// Declares a stream, and returns its current element.
    fn add_stream(&mut self, stream_type: &str, arguments: &str) -> String {
        let name = format!("s{}", self.stream_count);
        self.stream_count += 1;
        self.declarations.push(format!("{stream_type} {name}{arguments};"));
        format!("{name}[index]")
    }

    fn add_output(&mut self, stream_type: &str, arguments: &str, value: &str) {
        let element = self.add_stream(stream_type, arguments);
        self.statements.push(Statement::ForEachElement(format!("{element} = {value};")));
    }

    /// The template arguments of a matrix's stream.
    fn describe_matrix(&mut self, view: View, operand: LoopOperand) -> String {
        let array = self.program.arrays[view.array];
        let index = self.add_operand(operand);
        let is_state = array.storage != Storage::Scratch;
        self.state_matrices |= u32::from(is_state).unbounded_shl(index as u32);
        let access = if is_state { "ACCESS" } else { "Access::Vector" };
        format!("{}, {index}, {access}", get_element_type(array.dtype))
    }

    /// The current element of a leaf that is not a scalar.
    fn load_element(&mut self, leaf: ExprOp) -> String {
        if let Some((_, element)) = self.elements.iter().rfind(|(known, _)| *known == leaf) {
            return element.clone();
        }
        let element = match leaf {
            ExprOp::Gradient => self.add_stream("GradientInput<ACCESS>", ""),
            ExprOp::Decode(codes) => {
                let index = self.add_operand(LoopOperand::Input(codes.words));
                let bit_count = self.add_constant(codes.bit_count as f64);
                self.add_stream(&format!("CodesInput<{index}>"), &format!("(context, {bit_count})"))
            }
            ExprOp::Load(view) if view.rows == Dim::ONE || view.columns == Dim::ONE => {
                let index = self.add_operand(LoopOperand::Input(view));
                let (kind, arguments) =
                    if view.rows == Dim::ONE { ("Column", "(cursor)") } else { ("Row", "") };
                self.add_stream(&format!("{kind}Input<{}, {index}>", get_element_type(view.dtype)), arguments)
            }
            ExprOp::Load(view) => {
                let arguments = self.describe_matrix(view, LoopOperand::Input(view));
                self.add_stream(&format!("MatrixInput<{arguments}>"), "")
            }
            _ => unreachable!("a loop cannot read {leaf:?}"),
        };
        self.elements.push((leaf, element.clone()));
        element
    }

    fn load_scalar(&mut self, leaf: ExprOp) -> String {
        match leaf {
            ExprOp::Constant(constant) => self.add_constant(constant),
            ExprOp::Input(input) => format!("context.get_input({})", input as usize),
            ExprOp::RuleScalar(scalar) => {
                format!("context.get_input({})", FIRST_RULE_SCALAR + scalar as usize)
            }
            ExprOp::Load(view) => {
                let index = self.add_operand(LoopOperand::Input(view));
                format!("double(*context.get_elements<{}>({index}))", get_element_type(view.dtype))
            }
            _ => unreachable!("{leaf:?} is not a scalar"),
        }
    }

    /// `value` for one element. A scalar is evaluated before the loop.
    fn broadcast(&mut self, value: Value, float_type: &str) -> String {
        if !value.is_scalar {
            return value.text;
        }
        let name = format!("u{}", self.declarations.len());
        self.declarations.push(format!("const {float_type} {name} = {};", value.text));
        name
    }

    fn evaluate(&mut self, expr: &Expr, float_type: &str) -> String {
        let mut stack: Vec<Value> = Vec::new();
        for &op in &expr.code {
            let mut pop = || stack.pop().expect("the code is in postfix order");
            let value = match op {
                ExprOp::Unary(op) => {
                    let x = pop();
                    Value { text: format_unary(op, &x.text), ..x }
                }
                ExprOp::Binary(mut op) => {
                    let [mut y, x] = [pop(), pop()];
                    let is_scalar = x.is_scalar && y.is_scalar;
                    // The result is rounded to f32, so one more rounding error in f64 is harmless.
                    if op == Binary::Div && expr.is_f64 && y.is_scalar && !is_scalar {
                        (op, y.text) = (Binary::Mul, format_binary(op, "1", &y.text));
                    }
                    let [x, y] =
                        [x, y].map(|z| if is_scalar { z.text } else { self.broadcast(z, float_type) });
                    Value { text: format_binary(op, &x, &y), is_scalar }
                }
                leaf if leaf.is_scalar_leaf() => Value { text: self.load_scalar(leaf), is_scalar: true },
                leaf => {
                    let element = self.load_element(leaf);
                    Value {
                        text: if expr.is_f64 { format!("double({element})") } else { element },
                        is_scalar: false,
                    }
                }
            };
            stack.push(value);
        }
        self.broadcast(stack.pop().expect("an expression has a result"), float_type)
    }

    /// Declares a variable with `value` in each element, and returns its name.
    fn add_variable(&mut self, float_type: &str, value: &str) -> String {
        let name = format!("v{}", self.declarations.len());
        self.declarations.push(format!("{float_type} {name}[16];"));
        self.statements.push(Statement::ForEachElement(format!("{name}[index] = {value};")));
        name
    }

    fn assign(&mut self, target: View, value: &str) {
        let name = self.add_variable(get_element_type(target.dtype), value);
        self.elements.push((ExprOp::Load(target), format!("{name}[index]")));
        if !self.computed.contains(&target) {
            self.computed.push(target);
        }
    }

    /// Whether a later step, or an operation after the loop's first write to the array, reads it from memory.
    fn is_live(&self, view: View) -> bool {
        let contains = |views: Vec<View>| views.iter().any(|other| other.array == view.array);
        let ops = &self.program.ops;
        let writer = self.ops.iter().find(|&&index| contains(ops[index].1.get_outputs()));
        let mut later = *writer.expect("the loop writes it")..ops.len();
        self.program.arrays[view.array].storage != Storage::Scratch
            || later.any(|index| !self.ops.contains(&index) && contains(ops[index].1.get_inputs()))
    }

    fn add_expression(&mut self, expr: &Expr, sink: Sink) {
        let float_type = if expr.is_f64 { "double" } else { "float" };
        let mut value = self.evaluate(expr, float_type);
        if expr.columns == Dim::ONE && matches!(sink, Sink::ReduceSum(_)) {
            value = format!("keep_first_column(cursor, index, {value})");
        }
        let sums = match sink {
            Sink::Store(target) => return self.assign(target, &value),
            Sink::Encode(codes) => {
                let index = self.add_operand(LoopOperand::Output(codes.words));
                let bit_count = self.add_constant(codes.bit_count as f64);
                return self.add_output(
                    &format!("CodesOutput<{index}>"),
                    &format!("(context, {bit_count})"),
                    &value,
                );
            }
            Sink::ApplyUpdate { squared_norm, decays } => {
                (self.source.decays, self.writes_weights) = (decays, true);
                let index = self.add_operand(LoopOperand::Sum(squared_norm));
                return self.add_output(&format!("UpdateOutput<{index}, ACCESS>"), "", &value);
            }
            Sink::ReduceSum(sum) => vec![("Sum", sum, LoopOperand::Sum(sum))],
            Sink::RowAndColumnSums { mut rows, columns } => {
                if let Some(rows) = rows.take_if(|_| self.kind == LoopKind::Thin) {
                    let name = self.add_variable(float_type, &value);
                    self.statements.push(Statement::Once(format!("sum_rows(cursor, {name});")));
                    self.assign(rows, &format!("{name}[index]"));
                }
                let rows = rows.map(|rows| ("RowSums", rows, LoopOperand::RowSums(rows)));
                rows.into_iter().chain([("ColumnSums", columns, LoopOperand::ColumnSums(columns))]).collect()
            }
        };
        for (kind, sum, operand) in sums {
            if self.is_live(sum) {
                let index = self.add_operand(operand);
                self.add_output(&format!("{kind}Output<{float_type}, {index}>"), "", &value);
            }
        }
    }

    fn add_product(&mut self, op: &MatMul) {
        self.source.product_depth = op.left.columns.len;
        let mut value = if let LoopKind::Wide { tf32 } = self.kind {
            let [index, _] =
                [op.left, op.right.t()].map(|factor| self.add_operand(LoopOperand::Input(factor)));
            self.add_stream(&format!("ProductInput<{tf32}, {index}>"), "(cursor)")
        } else {
            let left = self.load_element(ExprOp::Load(op.left)).replace("[index]", "");
            let index = self.add_operand(LoopOperand::Input(op.right));
            let stream_type = format!("ThinProductInput<decltype({left}), {index}, {}>", self.product_count);
            self.add_stream(&stream_type, &format!("(cursor, {left})"))
        };
        self.product_count += 1;
        if let Some(base) = op.base {
            value = format!("{} + {:?}f * {value}", self.load_element(ExprOp::Load(base)), op.sign);
        }
        self.assign(op.product, &value);
    }

    fn store_results(&mut self) {
        for target in std::mem::take(&mut self.computed) {
            if !self.is_live(target) {
                continue;
            }
            let value = self.load_element(ExprOp::Load(target));
            let stream_type = if target.columns == Dim::ONE {
                let index = self.add_operand(LoopOperand::Output(target));
                format!("RowOutput<{}, {index}>", get_element_type(target.dtype))
            } else {
                self.stores_f32 |= self.program.arrays[target.array].dtype == Dtype::F32;
                format!("MatrixOutput<{}>", self.describe_matrix(target, LoopOperand::Output(target)))
            };
            self.add_output(&stream_type, "", &value);
        }
    }

    /// The statements of one step. Consecutive ones for each element share a block.
    fn format_statements(&self) -> String {
        let is_elementwise = |statement: &Statement| matches!(statement, Statement::ForEachElement(_));
        let blocks = self.statements.chunk_by(|a, b| is_elementwise(a) && is_elementwise(b)).map(|block| {
            let lines =
                block.iter().map(|(Statement::ForEachElement(line) | Statement::Once(line))| line.as_str());
            let lines = Vec::from_iter(lines).join("\n                ");
            match is_elementwise(&block[0]) {
                true => format!("UNROLLED(index, 16) {{\n                {lines}\n            }}"),
                false => lines,
            }
        });
        Vec::from_iter(blocks).join("\n            ")
    }

    fn finish(self) -> LoopSource {
        let Self { state_matrices, writes_weights, .. } = self;
        let (traits, context_type, vector_step) = if self.kind == LoopKind::Thin {
            (String::new(), "ThinContext", 16)
        } else {
            let reads_gradient = self.elements.iter().any(|(leaf, _)| *leaf == ExprOp::Gradient);
            let is_short = self.product_count == 0 && !writes_weights && self.stream_count <= 4;
            let traits = format!(
                "
    static constexpr int BLOCKS = {};
    static constexpr bool READS_GRADIENT = {reads_gradient}, WRITES_WEIGHTS = {writes_weights};",
                if is_short { 3 } else { 2 }
            );
            (traits, "LoopContext", if self.stores_f32 || writes_weights { 16 } else { 4 })
        };
        let declarations = self.declarations.join("\n        ");
        let statements = self.format_statements();
        let streams: String = (0..self.stream_count).map(|index| format!(", s{index}")).collect();
        let text = format!(
            "{{{traits}
    static constexpr uint32_t STATE_MATRICES = {state_matrices:#b};

    template <Access ACCESS> static void run(const {context_type} &context) {{
        Cursor<{vector_step}, {context_type}> cursor(context);
        {declarations}
        run_tile(cursor, [&] {{
            {statements}
        }}{streams});
    }}
}}"
        );
        LoopSource { text, ..self.source }
    }
}
