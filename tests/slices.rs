//! The parts of the safe API that check slices against a parameter.

use nystep::{Dtype, ErrorKind, Hyperparameters, Optimizer, Outcome, Param, StepArgs, Tensors, bf16};

fn create_sgd_optimizer(options: &str, param: Param) -> Optimizer {
    let mut optimizer = Optimizer::new(&format!("rule=sgd momentum=0.5 {options}")).unwrap();
    optimizer.add_param(param).unwrap();
    optimizer
}

#[test]
fn slice_of_wrong_length_or_dtype_is_rejected_by_name() {
    let mut optimizer = create_sgd_optimizer("", Param::new("w", &[3]));
    let mut weights = [0f32; 3];
    let length_error =
        optimizer.step([Tensors::new(&mut weights, &[1f32; 2])], StepArgs::new(1.0)).unwrap_err();
    let dtype_error =
        optimizer.step([Tensors::new(&mut weights, &[1f64; 3])], StepArgs::new(1.0)).unwrap_err();
    assert_eq!(
        length_error.to_string(),
        r#"parameter "w" needs 3 elements of f32 for its gradient, not 2 of f32"#
    );
    assert_eq!((dtype_error.kind(), weights), (ErrorKind::InvalidArgument, [0.0; 3]));
    let skipped = optimizer.step([Tensors::new(&mut weights, &[f32::NAN; 3])], StepArgs::new(1.0));
    assert_eq!(skipped.unwrap(), Outcome::Skipped { param: Some(0) });
}

#[test]
fn low_precision_weights_are_required_and_written() {
    let mut optimizer =
        create_sgd_optimizer("", Param { copy_dtype: Some(Dtype::Bf16), ..Param::new("w", &[1]) });
    let mut weights = [1f32];
    let mut copy = [bf16::ZERO];
    assert!(optimizer.step([Tensors::new(&mut weights, &[4f32])], StepArgs::new(1.0)).is_err());
    optimizer.step([Tensors::new(&mut weights, &[4f32]).with_copy(&mut copy)], StepArgs::new(1.0)).unwrap();
    assert_eq!((weights, copy), ([-3.0], [bf16::from_f32(-3.0)]));
}

#[test]
fn caller_can_own_state_hyperparameters_and_delta() {
    let mut optimizer = create_sgd_optimizer("state=host", Param::new("w", &[2]));
    let mut momentum = [0f32; 2];
    let mut counts = [0i64; 2];
    let mut delta = [0f32; 2];
    let hyperparameters = [Hyperparameters {
        lr: 2.0,
        beta1: 0.25,
        beta2: 0.0,
        eps: 1.0,
        weight_decay: 0.0,
        grad_multiplier: 1.0,
    }];
    for _ in 0..2 {
        let mut state = [bytemuck::bytes_of_mut(&mut momentum), bytemuck::bytes_of_mut(&mut counts)];
        let mut args = StepArgs::new(0.0);
        args.numbers = Some(&hyperparameters);
        optimizer
            .step([Tensors::change(&mut delta, None, &[4f32, -8.0]).with_state(&mut state)], args)
            .unwrap();
    }
    assert_eq!((momentum, counts, delta), ([5.0, -10.0], [2, 2], [-10.0, 20.0]));
    assert!(optimizer.step([Tensors::change(&mut delta, None, &[0f32; 2])], StepArgs::new(1.0)).is_err());
}

#[test]
fn the_norm_needs_only_gradients_and_adams_moments_continue_exactly() -> nystep::Result<()> {
    let mut optimizer = Optimizer::new("rule=adamw beta1=0.5 beta2=0.75 eps=1e-30 threads=1")?;
    optimizer.add_param(Param::new("w", &[2]))?;
    let gradient = [3f32, -4.0];
    assert_eq!(
        optimizer.compute_grad_norm([(0, Tensors::from_gradient(&gradient))], StepArgs::new(0.0))?,
        5.0
    );

    // The moments of one step on the opposite gradient. The next mean is a third of the gradient.
    let moments = nystep::AdamMoments {
        mean: &[-1.5f32, 2.0],
        variance: &[2.25, 4.0],
        step_count: 1,
        betas: [0.5, 0.75],
    };
    optimizer.import_adam_moments(0, moments)?;
    let mut weights = [0f32; 2];
    optimizer.step([Tensors::new(&mut weights, &gradient)], StepArgs::new(3.0))?;
    assert!((weights[0] + 1.0).abs() < 1e-6 && (weights[1] - 1.0).abs() < 1e-6, "{weights:?}");
    Ok(())
}
