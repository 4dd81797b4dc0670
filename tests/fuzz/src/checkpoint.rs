//! Any bytes are loaded, or rejected with the optimizer unchanged. The seed is the committed checkpoint.
//! A fuzzing build ignores the checksums, which would otherwise reject nearly every input before it is parsed.

#![no_main]

use nystep::{Dtype, Optimizer, Param};

fn serialize(optimizer: &mut Optimizer) -> Vec<u8> {
    let mut bytes = Vec::new();
    optimizer.save_to(&mut bytes).unwrap();
    bytes
}

fn create_fixture_optimizer() -> nystep::Result<Optimizer> {
    let mut optimizer = Optimizer::new("rank=2 threads=1")?;
    for rule in ["clean", "clean-core", "adamw", "sgd", "muon", "soap"] {
        let group = optimizer.add_group(&format!("rule={rule}"))?;
        optimizer.add_param(Param {
            group,
            batch_dims: 1,
            ..Param::new(format!("{rule}.f32"), &[2, 5, 5])
        })?;
        optimizer.add_param(Param {
            group,
            dtype: Dtype::F64,
            ..Param::new(format!("{rule}.f64"), &[5, 5])
        })?;
    }
    optimizer.add_param(Param::new("bias", &[5]))?;
    Ok(optimizer)
}

static MODEL: std::sync::Mutex<Option<(Optimizer, Vec<u8>)>> = std::sync::Mutex::new(None);

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let mut model = MODEL.lock().unwrap();
    let (optimizer, initial_state) = model.get_or_insert_with(|| {
        let mut optimizer = create_fixture_optimizer().unwrap();
        let initial_state = serialize(&mut optimizer);
        (optimizer, initial_state)
    });
    if optimizer.load_from(bytes).is_ok() {
        optimizer.load_from(initial_state).unwrap();
    }
    assert!(serialize(optimizer) == *initial_state);
});
