use super::*;
use crate::tensor::Split;

fn build(row_split: Option<Split>, body: impl FnOnce(&mut Builder)) -> Program {
    let sharding = Sharding { splits: [row_split, None], ..Sharding::default() };
    let mut ir = Builder::new(MatrixShape { sharding, ..MatrixShape::new(6, 4, Dtype::F32) });
    body(&mut ir);
    ir.finish()
}

fn normalize_gradient(ir: &mut Builder) {
    let gradient = ir.eval(ir.load_gradient());
    let squared_norm = ir.reduce_sum(gradient.square());
    ir.run_if(Condition::Later, |ir| ir.apply_update(gradient / squared_norm.sqrt()));
}

#[test]
fn a_program_prints_one_line_for_each_operation() {
    let expected = "(%0[6, 4]) = store Mul(Gradient, Multiplier)\n\
                    (%1[1, 1]) = reduce_sum Square(%0[6, 4])\n\
                    if Later: (%2[1, 1]) = apply_update Div(%0[6, 4], Sqrt(%1[1, 1]))\n";
    assert_eq!(build(None, normalize_gradient).to_string(), expected);
}

#[test]
fn a_shard_reduces_its_sums_over_rows_together_before_their_first_use() {
    let program = build(Some(Split { global_len: 20, offset: 3 }), |ir| {
        let gradient = ir.eval(ir.load_gradient());
        let [row_sums, column_sums] = ir.sum_rows_and_columns(gradient.square());
        let gram = ir.compute_gram(gradient);
        ir.assign(gradient, gradient / row_sums);
        ir.apply_update(gradient * column_sums.t() * gram.diagonal().t());
    });
    let all_reduces: Vec<_> =
        program.ops.iter().enumerate().filter(|(_, (_, op))| matches!(op, Op::AllReduce(_))).collect();
    let [(index, (_, op))] = all_reduces[..] else { panic!("expected one all-reduce in\n{program}") };
    assert_eq!(index, program.ops.len() - 2);
    assert_eq!(op.to_string(), "(%2[4, 1], %3[4, 4]) = all_reduce %2[4, 1], %3[4, 4]");
}

#[test]
fn views_address_the_expected_elements() {
    build(None, |ir| {
        let square = ir.add_scratch(Dim::fixed(5), Dim::fixed(5), Dtype::F32);
        let block = square.take_rows(1..3).take_columns(2..5);
        assert_eq!((block.offset, block.get_end()), (7, 15));
        assert_eq!((block.t().row_stride, block.t().column_stride), (1, 5));
        assert_eq!((square.diagonal().row_stride, square.diagonal().get_end()), (6, 25));
    });
}

/// A test in which `$body`, given a 6×4 matrix in scratch, makes a program that is rejected with `$message`.
macro_rules! test_rejection {
    ($($name:ident: $message:literal, |$ir:ident, $matrix:ident| $body:expr;)*) => {$(
        #[test]
        #[should_panic(expected = $message)]
        fn $name() {
            build(None, |$ir| {
                let $matrix = $ir.eval($ir.load_gradient());
                $body;
            });
        }
    )*};
}

test_rejection! {
    rejects_a_power_of_an_array: "`pow` takes scalars only", |ir, matrix| ir.eval(matrix.pow(2.0));
    rejects_mismatched_factors: "inner dimensions", |ir, matrix| ir.matmul(matrix, matrix);
    rejects_a_view_past_its_array: "does not fit", |ir, matrix| ir.eval(View { offset: 1, ..matrix });
    rejects_an_update_of_another_shape: "expected [6, 4]", |ir, matrix| ir.apply_update(matrix.t().into());
    rejects_a_nonsquare_qr: "is not f32[6, 6]", |ir, matrix| ir.push(Op::Qr { matrix, q: matrix });
    rejects_an_aliased_store: "through another view", |ir, matrix| ir.assign(matrix, matrix.take_columns(0..1));
    rejects_a_deep_stack: "deeper than 8", |ir, matrix| {
        ir.eval((0..MAX_STACK_DEPTH).fold(Expr::from(matrix), |sum, _| matrix + sum))
    };
    rejects_nested_conditions: "nested", |ir, _matrix| {
        ir.run_if(Condition::Later, |ir| ir.run_if(Condition::Refresh, |_| {}))
    };
    rejects_scratch_from_another_condition: "have not written it", |ir, matrix| {
        let mut copy = matrix;
        ir.run_if(Condition::First, |ir| copy = ir.eval(matrix));
        ir.apply_update(copy.into())
    };
}
