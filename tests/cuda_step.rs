//! The safe step over cudarc's slices. `scripts/test-cuda` runs it on the emulated driver.

use std::sync::Arc;

use nystep::cudarc::driver::{CudaContext, CudaSlice, CudaStream};
use nystep::{CudaTensors, ErrorKind, Optimizer, Outcome, Param, Shard, StepArgs, Sums, Tensors};

const SHAPE: [usize; 2] = [24, 16];
const ELEMENT_COUNT: usize = SHAPE[0] * SHAPE[1];

fn create_optimizer(options: &str, param: Param) -> Optimizer {
    let mut optimizer = Optimizer::new(&format!("rank=4 tf32=off {options}")).unwrap();
    optimizer.add_param(param).unwrap();
    optimizer
}

fn create_gradient(seed: u64) -> Vec<f32> {
    let mut random = fastrand::Rng::with_seed(seed);
    (0..ELEMENT_COUNT).map(|_| random.f32() - 0.5).collect()
}

fn upload(stream: &Arc<CudaStream>, values: &[f32]) -> CudaSlice<f32> {
    let slice = stream.clone_htod(values).unwrap();
    stream.synchronize().unwrap();
    slice
}

fn assert_close(stream: &Arc<CudaStream>, actual: &CudaSlice<f32>, expected: &[f32]) {
    let actual = stream.clone_dtoh(actual).unwrap();
    stream.synchronize().unwrap();
    assert!(expected.iter().any(|x| x.abs() > 1e-3));
    assert!(actual.iter().zip(expected).all(|(x, y)| (x - y).abs() < 1e-4), "{actual:?} != {expected:?}");
}

#[test]
#[ignore = "it needs a CUDA driver"]
fn steps_match_the_cpu_and_are_ordered_before_reads_on_another_stream() {
    let context = CudaContext::new(0).unwrap();
    let [stream, other_stream] = [(); 2].map(|()| context.new_stream().unwrap());
    let mut cpu = create_optimizer("", Param::new("w", &SHAPE));
    let mut gpu = create_optimizer("device=cuda state=host", Param::new("w", &SHAPE));
    let arrays = gpu.state_arrays(0).unwrap().iter();
    let mut state: Vec<CudaSlice<u8>> =
        arrays.map(|array| stream.alloc_zeros(array.bytes()).unwrap()).collect();
    let mut expected = vec![0f32; ELEMENT_COUNT];
    let mut weights = upload(&other_stream, &expected);
    let gradients: Vec<_> = (0..4).map(|seed| upload(&other_stream, &create_gradient(seed))).collect();
    for (seed, gradient) in (0..).zip(&gradients) {
        cpu.step([Tensors::new(&mut expected, &create_gradient(seed))], StepArgs::new(0.01)).unwrap();
        let tensors = CudaTensors::new(&mut weights, gradient).with_state(&mut state);
        gpu.step_cuda(&stream, [tensors], StepArgs::new(0.01)).unwrap();
    }
    assert_close(&other_stream, &weights, &expected);
    gpu.wait().unwrap();
    assert_eq!((gpu.outcome(), gpu.report().steps_applied), (Outcome::Applied, 4));
}

#[test]
#[ignore = "it needs a CUDA driver"]
fn an_all_reduce_changes_the_sums_on_the_device() {
    let stream = CudaContext::new(0).unwrap().new_stream().unwrap();
    let mut shard = Param::new("w", &SHAPE);
    shard.shard = Some(Shard { global_rows: 2 * SHAPE[0], row_offset: 0 });
    // It simulates a second rank with the same gradient and the other rows.
    let mut double_sums = |sums: Sums| {
        match sums {
            Sums::F32(sums) => sums.iter_mut().for_each(|sum| *sum *= 2.0),
            Sums::F64(sums) => {
                let [.., actual_coverage, expected_coverage] = sums else {
                    panic!("{sums:?} has no coverage")
                };
                *actual_coverage = *expected_coverage / 2.0;
                sums.iter_mut().for_each(|sum| *sum *= 2.0);
            }
        }
        Ok(())
    };
    let mut optimizer = create_optimizer("device=cuda rule=sgd momentum=0 clip_norm=1", shard);
    let mut delta = upload(&stream, &[0.0; ELEMENT_COUNT]);
    let gradient = upload(&stream, &[1.0; ELEMENT_COUNT]);
    let mut args = StepArgs::new(1.0);
    args.all_reduce = Some(&mut double_sums);
    let tensors = CudaTensors::change(&mut delta, None::<&CudaSlice<f32>>, &gradient);
    optimizer.step_cuda(&stream, [tensors], args).unwrap();
    assert_close(&stream, &delta, &[-(2.0 * ELEMENT_COUNT as f32).sqrt().recip(); ELEMENT_COUNT]);
}

#[test]
#[ignore = "it needs a CUDA driver"]
fn a_short_slice_and_a_cpu_optimizer_are_rejected() {
    let stream = CudaContext::new(0).unwrap().new_stream().unwrap();
    let mut weights = upload(&stream, &[0.0; ELEMENT_COUNT]);
    let gradient = upload(&stream, &[1.0; 3]);
    for (options, kind, fragment) in [
        ("device=cuda", ErrorKind::InvalidArgument, "needs 384 elements of f32 for its gradient, not 3"),
        ("device=cpu", ErrorKind::Unsupported, "device=cuda"),
    ] {
        let mut optimizer = create_optimizer(options, Param::new("w", &SHAPE));
        let tensors = [(0, CudaTensors::new(&mut weights, &gradient))];
        let error = optimizer.step_some_cuda(&stream, tensors, StepArgs::new(1.0)).unwrap_err();
        assert!(error.kind() == kind && error.to_string().contains(fragment), "{error}");
    }
}
