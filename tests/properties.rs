//! Seeded properties over shapes, strides, orders of calls, and invalid input.

use std::collections::HashSet;

use nystep::ffi::{
    NYS_F32, NYS_OK, NYS_OVERLAP, nys_add_param, nys_create, nys_destroy, nys_param, nys_step, nys_step_args,
};
use nystep::{ErrorKind, Optimizer, Outcome, Param, StepArgs, Tensors};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;

fn create_config(cases: u32) -> ProptestConfig {
    ProptestConfig {
        cases,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    }
}

fn generate_rules() -> impl Strategy<Value = &'static str> {
    select(&["clean", "clean-core", "adamw", "sgd", "muon", "soap"][..])
}

/// Strides for `shape`: its axes in any order and direction, with gaps.
fn generate_strides(shape: &[usize], random: &mut fastrand::Rng) -> Vec<isize> {
    let mut order: Vec<usize> = (0..shape.len()).collect();
    let mut strides = vec![0; shape.len()];
    let mut span = 1;
    random.shuffle(&mut order);
    for axis in order {
        let stride = span + random.isize(0..4) / 2 * random.isize(0..3);
        strides[axis] = if random.u8(..5) == 0 { -stride } else { stride };
        span = stride * shape[axis].max(1) as isize;
    }
    strides
}

/// Each element's offset from the first, in row-major order.
fn compute_offsets(shape: &[usize], strides: &[isize]) -> Vec<isize> {
    shape.iter().zip(strides).fold(vec![0], |outer, (&len, stride)| {
        outer.iter().flat_map(|first| (0..len as isize).map(move |index| first + index * stride)).collect()
    })
}

/// A buffer that holds `values` at their offsets, and NaN in the gaps.
fn scatter_values(values: &[f64], offsets: &[isize]) -> Vec<f64> {
    let (Some(low), Some(high)) = (offsets.iter().min(), offsets.iter().max()) else { return Vec::new() };
    let mut buffer = vec![f64::NAN; (high - low + 1) as usize];
    offsets.iter().zip(values).for_each(|(offset, &x)| buffer[(offset - low) as usize] = x);
    buffer
}

fn generate_values(len: usize, random: &mut fastrand::Rng) -> Vec<f64> {
    (0..len).map(|_| random.f64() - 0.5).collect()
}

#[derive(Clone, Debug)]
enum Action {
    Add(usize, usize),
    /// A bit for each parameter that has a gradient.
    Step(u8),
    Set(f32),
    Resume,
    InvalidCall,
}

fn generate_actions() -> impl Strategy<Value = Vec<Action>> {
    let action = prop_oneof![
        2 => (1..20usize, 1..20usize).prop_map(|(rows, columns)| Action::Add(rows, columns)),
        6 => any::<u8>().prop_map(Action::Step),
        1 => (0.0..0.99f32).prop_map(Action::Set),
        1 => Just(Action::Resume),
        1 => Just(Action::InvalidCall),
    ];
    vec(action, 0..30)
}

/// Runs the actions. The reference run omits those that must change nothing, and steps all parameters at once.
fn run_actions(rule: &str, actions: &[Action], is_reference: bool) -> Vec<Vec<f32>> {
    let create_optimizer = || {
        Optimizer::new(&format!(
            "rule={rule} rank=3 refresh_every=3 refresh_first=2 weight_decay=0.1 threads=1"
        ))
        .unwrap()
    };
    let mut optimizer = create_optimizer();
    let mut params = vec![];
    let mut weights = vec![];
    let mut random = fastrand::Rng::with_seed(0);
    for action in actions {
        match *action {
            Action::Add(rows, columns) => {
                params.push(Param::new("", &[rows, columns]));
                weights.push(vec![1f32; rows * columns]);
                optimizer.add_param(params[params.len() - 1].clone()).unwrap();
            }
            Action::Step(gradient_mask) => {
                let gradients: Vec<Vec<f32>> =
                    weights.iter().map(|w| w.iter().map(|_| random.f32() - 0.5).collect()).collect();
                let all = weights.iter_mut().zip(&gradients).enumerate().map(|(id, (w, g))| {
                    (
                        id,
                        if gradient_mask >> (id % 8) & 1 == 1 { Tensors::new(w, g) } else { Tensors::skip() },
                    )
                });
                if is_reference {
                    optimizer.step(all.map(|(_, tensors)| tensors), StepArgs::new(0.1)).unwrap();
                } else {
                    all.rev().for_each(|one| {
                        assert_eq!(optimizer.step_some([one], StepArgs::new(0.1)).unwrap(), Outcome::Applied)
                    });
                }
            }
            Action::Set(beta) => {
                let nesterov = beta < 0.5 && matches!(rule, "sgd" | "muon");
                optimizer.set(0, &format!("beta1={beta} nesterov={nesterov}")).unwrap();
            }
            Action::Resume if !is_reference => {
                let mut checkpoint = Vec::new();
                optimizer.save_to(&mut checkpoint).unwrap();
                optimizer = create_optimizer();
                params.iter().for_each(|param| drop(optimizer.add_param(param.clone())));
                optimizer.load_from(&checkpoint).unwrap();
            }
            Action::InvalidCall if !is_reference => {
                let too_long = [1f32; 400];
                assert!(
                    optimizer.set(0, "beta2=0.5 eps=-1").is_err()
                        && optimizer.load_from(b"nonsense!").is_err()
                );
                assert!(optimizer.add_param(Param { batch_dims: 2, ..Param::new("", &[3]) }).is_err());
                let error = optimizer
                    .step(weights.iter_mut().map(|w| Tensors::new(w, &too_long)), StepArgs::new(-1.0));
                assert_eq!(error.unwrap_err().kind(), ErrorKind::InvalidArgument);
            }
            Action::Resume | Action::InvalidCall => {}
        }
    }
    weights
}

/// The status of a step on two tensors that start at these elements of one buffer.
fn step_in_one_buffer(tensors: &[(Vec<usize>, Vec<isize>, isize); 2]) -> i32 {
    let mut memory = vec![0f32; 20_000];
    let gradient = vec![1f32; 20_000];
    let null = std::ptr::null_mut();
    // SAFETY: the buffers reach further than any of the tensors, and all else that is passed outlives its call.
    unsafe {
        let mut optimizer = std::ptr::null_mut();
        let mut args = std::mem::zeroed::<nys_step_args>();
        assert_eq!(nys_create(c"rule=sgd threads=1".as_ptr(), &mut optimizer, null), NYS_OK);
        for (shape, strides, _) in tensors {
            let size = size_of::<nys_param>() as u64;
            let ndim = shape.len() as i32;
            let param = nys_param {
                size,
                ndim,
                shape: shape.as_ptr().cast(),
                strides: strides.as_ptr().cast(),
                dtype: NYS_F32,
                ..std::mem::zeroed()
            };
            assert_eq!(nys_add_param(optimizer, &param, std::ptr::null_mut(), null), NYS_OK);
        }
        args.size = size_of::<nys_step_args>() as u64;
        let middle = memory.as_mut_ptr().add(10_000);
        let weights = tensors.each_ref().map(|(_, _, start)| middle.offset(*start).cast());
        let status = nys_step(
            optimizer,
            weights.as_ptr(),
            [gradient.as_ptr().add(10_000).cast(); 2].as_ptr(),
            2,
            &args,
            null,
        );
        nys_destroy(optimizer);
        status
    }
}

proptest! {
    #![proptest_config(create_config(400))]

    #[test]
    fn any_layout_gives_the_row_major_result_and_preserves_the_gaps(
        rule in generate_rules(),
        shape in vec(prop_oneof![1 => 0..2usize, 8 => 1..7usize, 1 => 16..40usize], 0..5),
        (batch_dims, row_dims, rank, seed) in (any::<Index>(), any::<Index>(), 1..20usize, any::<u64>()),
    ) {
        prop_assume!(shape.iter().product::<usize>() < 3000);
        let mut random = fastrand::Rng::with_seed(seed);
        let len = shape.iter().product();
        let batch_dims = batch_dims.index(shape.len() / 2 + 1);
        let row_dims = row_dims.index(shape.len() - batch_dims + 1);
        // A rank above the gradient's leaves ties among the eigenvectors, which rounding then breaks.
        let (rows, columns) = shape[batch_dims..].split_at(row_dims);
        let rank = rank.min(rows.iter().product()).min(columns.iter().product()).max(1);
        let dense = Param {
            dtype: nystep::Dtype::F64,
            batch_dims,
            row_dims: Some(row_dims),
            ..Param::new("p", &shape)
        };
        let layouts = [generate_strides(&shape, &mut random), generate_strides(&shape, &mut random)];
        let [weight_offsets, gradient_offsets] = layouts.each_ref().map(|strides| compute_offsets(&shape, strides));
        let [strides, grad_strides] = layouts.map(Some);
        let [mut row_major, mut strided] = [dense.clone(), Param { strides, grad_strides, ..dense }].map(|param| {
            let mut optimizer = Optimizer::new(&format!("rule={rule} rank={rank} refresh_every=2 refresh_first=2 threads=1")).unwrap();
            optimizer.add_param(param).unwrap();
            optimizer
        });
        let mut expected = generate_values(len, &mut random);
        let mut weights = scatter_values(&expected, &weight_offsets);
        for _ in 0..4 {
            let gradient = generate_values(len, &mut random);
            row_major.step([Tensors::new(&mut expected, &gradient)], StepArgs::new(0.1)).unwrap();
            strided.step([Tensors::new(&mut weights, &scatter_values(&gradient, &gradient_offsets))], StepArgs::new(0.1)).unwrap();
        }
        prop_assert!(expected.iter().all(|x| x.is_finite()) && strided.report().steps_applied == 4);
        for (actual, expected) in weights.iter().zip(scatter_values(&expected, &weight_offsets)) {
            prop_assert!(actual.is_nan() && expected.is_nan() || (actual - expected).abs() < 1e-5, "{actual} against {expected}");
        }
    }

    #[test]
    fn splitting_steps_resuming_and_rejected_calls_change_nothing(rule in generate_rules(), actions in generate_actions()) {
        prop_assert_eq!(run_actions(rule, &actions, false), run_actions(rule, &actions, true));
    }

    #[test]
    fn overlap_is_reported_exactly_when_an_element_is_shared(
        shapes in [vec(1..5usize, 0..4), vec(1..5usize, 0..4)],
        (distance, seed) in (-12..12isize, any::<u64>()),
    ) {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut start = -distance;
        let tensors = shapes.map(|shape| {
            start += distance;
            (shape.clone(), generate_strides(&shape, &mut random).iter().map(|stride| stride * 2).collect::<Vec<_>>(), start)
        });
        let [first, second] = tensors.each_ref().map(|(shape, strides, start)| {
            compute_offsets(shape, strides).iter().map(|offset| start + offset).collect::<HashSet<_>>()
        });
        prop_assert_eq!(step_in_one_buffer(&tensors), if first.is_disjoint(&second) { NYS_OK } else { NYS_OVERLAP });
    }

    #[test]
    fn accepted_options_render_to_text_that_means_the_same(
        text in "((rule|rank|beta1|momentum|eps|rho|seed|nesterov|clip_norm|\\PC{0,3})=(muon|clean|on|[0-9]{1,3}|0\\.[0-9]{1,20}|1e-[0-9]{1,2}|\\PC{0,2})[ ,]){0,3}",
    ) {
        match Optimizer::new(&text).and_then(|optimizer| optimizer.options(0)) {
            Ok(rendered) => prop_assert_eq!(Optimizer::new(&rendered).unwrap().options(0).unwrap(), rendered),
            Err(error) => prop_assert_eq!(error.kind(), ErrorKind::InvalidOption),
        }
    }
}
