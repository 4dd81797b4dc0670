//! The same inputs give the same bits on any number of threads.

use nystep::{Dtype, Element, Optimizer, Param, StepArgs, Tensors, bf16};

fn run_steps<E: Element>(rule: &str, threads: usize, convert: fn(f32) -> E) -> (Vec<Vec<E>>, Vec<u8>) {
    let (tall, wide) = if matches!(rule, "muon" | "soap" | "stiefel") { (410, 400) } else { (2500, 1700) };
    let params = [
        Param::new("tall", &[tall, 290]),
        Param::new("wide", &[130, wide]),
        Param { strides: Some(vec![1, 397]), ..Param::new("transposed", &[397, 215]) },
        Param { batch_dims: 1, ..Param::new("stack", &[5, 33, 21]) },
        Param::new("vector", &[400_003]),
    ];
    let mut optimizer = Optimizer::new(&format!(
        "rule={rule} rank=32 threads={threads} refresh_every=3 refresh_first=2 clip_norm=1"
    ))
    .unwrap();
    let mut random = fastrand::Rng::with_seed(0);
    let mut generate_tensors = || -> Vec<Vec<E>> {
        params
            .iter()
            .map(|param| (0..param.shape.iter().product()).map(|_| convert(random.f32() - 0.5)).collect())
            .collect()
    };
    for param in &params {
        optimizer.add_param(Param { dtype: E::DTYPE, ..param.clone() }).unwrap();
    }
    let mut weights = generate_tensors();
    let mut checkpoint = Vec::new();
    for _ in 0..4 {
        optimizer
            .step(
                weights.iter_mut().zip(&generate_tensors()).map(|(w, g)| Tensors::new(w, g)),
                StepArgs::new(0.01),
            )
            .unwrap();
    }
    optimizer.save_to(&mut checkpoint).unwrap();
    (weights, checkpoint)
}

fn assert_deterministic<E: Element + PartialEq>(convert: fn(f32) -> E) {
    for rule in ["clean", "clean-core", "adamw", "sgd", "muon", "soap", "stiefel"] {
        let expected = run_steps(rule, 1, convert);
        for threads in [2, 5] {
            assert!(
                run_steps(rule, threads, convert) == expected,
                "{rule} in {} on {threads} threads",
                E::DTYPE
            );
        }
    }
}

#[test]
fn any_thread_count_gives_the_same_bits() {
    assert_deterministic(|x| x);
    assert_deterministic(f64::from);
    assert_deterministic(bf16::from_f32);
}

#[test]
#[ignore = "needs 17 GB of memory"]
fn every_element_past_two_to_the_31_is_updated() {
    let rows = (1 << 16) + 1;
    let columns = 1 << 15;
    let gradient = vec![bf16::ONE; rows * columns];
    for rule in ["clean", "sgd"] {
        let mut optimizer = Optimizer::new(&format!("rule={rule} rank=4")).unwrap();
        optimizer.add_param(Param { dtype: Dtype::Bf16, ..Param::new("huge", &[rows, columns]) }).unwrap();
        let mut weights = vec![bf16::ZERO; rows * columns];
        optimizer.step([Tensors::new(&mut weights, &gradient)], StepArgs::new(1.0)).unwrap();
        assert!(weights.iter().all(|weight| weight.to_bits() != 0), "{rule}");
    }
}
