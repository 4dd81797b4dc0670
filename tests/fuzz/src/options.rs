//! Any text is rejected, or gives options that render to the same options and can take a step.

#![no_main]

use nystep::{Optimizer, Param, StepArgs, Tensors};

libfuzzer_sys::fuzz_target!(|text: &str| {
    let mut optimizer = Optimizer::new("threads=1").unwrap();
    if optimizer.set(0, text).is_ok() {
        let rendered = optimizer.options(0).unwrap();
        assert_eq!(Optimizer::new(&rendered).unwrap().options(0).unwrap(), rendered);
        optimizer.add_param(Param::new("w", &[3, 2])).unwrap();
        let mut weights = [0f32; 6];
        let gradient = [1f32, -2.0, 0.0, 3.0, 0.5, 1e-3];
        optimizer.step([Tensors::new(&mut weights, &gradient)], StepArgs::new(1e-3)).unwrap();
        assert!(weights.iter().all(|weight| weight.is_finite()));
    }
    drop(Optimizer::new(text));
});
