//! No step after the first allocates. This file has one test, since the count is the whole process's.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicUsize, Ordering};

use nystep::{Optimizer, Param, StepArgs, Tensors};

struct CountingAllocator;
static ALLOCATION_COUNT: AtomicUsize = AtomicUsize::new(0);

// SAFETY: it forwards every request to the system's allocator.
unsafe impl GlobalAlloc for CountingAllocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATION_COUNT.fetch_add(1, Ordering::Relaxed);
        // SAFETY: the caller's contract.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller's contract.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: CountingAllocator = CountingAllocator;

#[test]
fn only_the_first_step_allocates() {
    let shapes: [&[usize]; 4] = [&[9], &[300, 280], &[20, 7], &[150_000]];
    let mut random = fastrand::Rng::with_seed(0);
    let gradients =
        shapes.map(|shape| (0..shape.iter().product()).map(|_| random.f32() - 0.5).collect::<Vec<_>>());
    for rule in ["clean", "clean-core", "adamw", "sgd", "muon", "soap", "stiefel"] {
        for threads in [1, 3] {
            let mut optimizer =
                Optimizer::new(&format!("rule={rule} rank=32 threads={threads} clip_norm=1")).unwrap();
            for shape in shapes {
                optimizer.add_param(Param::new("", shape)).unwrap();
            }
            let mut weights = gradients.clone();
            let mut count_after_first_step = 0;
            // Past the 63 jobs after which rayon's own queue would allocate.
            for step in 0..70 {
                let tensors =
                    weights.iter_mut().zip(&gradients).enumerate().map(|(id, (weights, gradient))| {
                        // The first step sees one small parameter only, and so needs no threads.
                        if step == 0 && id > 0 { Tensors::skip() } else { Tensors::new(weights, gradient) }
                    });
                optimizer.step(tensors, StepArgs::new(1e-3)).unwrap();
                if step == 0 {
                    count_after_first_step = ALLOCATION_COUNT.load(Ordering::Relaxed);
                }
            }
            assert_eq!(
                ALLOCATION_COUNT.load(Ordering::Relaxed),
                count_after_first_step,
                "{rule} on {threads} threads"
            );
        }
    }
}
