//! The programs whose loops are compiled, and the test that writes `kernels/generated_*` from them.

use super::LoopSource;
use super::thin::replace_loops;
use super::wide::{find_loops, list_runs};
use crate::backend::cuda::lower::Target;
use crate::backend::cuda::lower::gemm::narrow_arrays;
use crate::backend::cuda::lower::schedule::schedule;
use crate::backend::cuda::lower::tests::{H100, build_program};
use crate::ir::fusion::StageKind;
use crate::tensor::Split;

const F32: Target = Target { tf32: false, ..H100 };
const ROW_SHARD: Option<Split> = Some(Split { global_len: 4096, offset: 0 });
/// Other shapes and ranks give the same sources.
const SHAPE: [usize; 2] = [2048, 1024];
const CONFIGURATIONS: [(&str, Target, Option<Split>); 11] = [
    ("rule=clean-polar", H100, None),
    ("rule=clean-polar", H100, ROW_SHARD),
    ("rule=clean-polar momentum_bits=32", H100, None),
    ("rule=clean-polar rank=64", H100, None),
    ("rule=clean-polar rank=64", H100, ROW_SHARD),
    ("rule=clean-polar", F32, None),
    ("rule=muon", H100, None),
    ("rule=muon nesterov=off", H100, None),
    ("rule=muon momentum_bits=8", H100, None),
    ("rule=muon", F32, None),
    ("rule=soap", H100, None),
];

const THIN_OPTIONS: [&str; 3] = ["rule=clean", "rule=clean boost=on", "rule=clean-polar"];
/// What a sweep contains depends on whether one block can take the vectors of each side.
const THIN_SHAPES: [[usize; 2]; 6] =
    [[2048, 2048], [4096, 2048], [2048, 4096], [4096, 768], [768, 4096], [768, 768]];

/// Distinct sources, each with the options that first needed it.
#[derive(Default)]
struct Catalog(Vec<(String, &'static str)>);

impl Catalog {
    fn add(&mut self, source: LoopSource, options: &'static str) {
        if self.0.iter().all(|(known, _)| *known != source.text) {
            self.0.push((source.text, options));
        }
    }

    /// `format_use` gives what follows the struct with an index.
    fn format_file(&self, header: &str, name: &str, format_use: impl Fn(usize) -> String) -> String {
        let loops = self.0.iter().enumerate().map(|(index, (text, options))| {
            format!("\n// {options}\nstruct {name}{index} {text};\n{}", format_use(index))
        });
        let preamble = "// scripts/build-ptx generates this file from the rules: see ../lower/loops.";
        format!("{preamble}\n\n#include \"{header}\"\n{}", String::from_iter(loops))
    }
}

fn generate_wide_loops() -> String {
    let mut catalog = Catalog::default();
    for (options, target, split) in CONFIGURATIONS {
        let program = build_program(options, SHAPE, split);
        let program = narrow_arrays(&program, target);
        for (ops, shape) in list_runs(&program) {
            catalog.add(LoopSource::generate_wide(&program, ops, shape, target), options);
        }
    }
    catalog.format_file("wide_loop.cuh", "Loop", |index| {
        format!(
            "KERNEL(loop_{index}, Launch, launch, Loop{index}::BLOCKS) {{ run_loop<Loop{index}>(launch); }}\n"
        )
    })
}

fn generate_thin_loops() -> String {
    let mut catalog = Catalog::default();
    for (options, shape) in
        THIN_OPTIONS.into_iter().flat_map(|options| THIN_SHAPES.map(|shape| (options, shape)))
    {
        let program = build_program(options, shape, None);
        let program = narrow_arrays(&program, H100);
        for stage in schedule(&program, &find_loops(&program, H100)).iter().flatten() {
            if let StageKind::FusedLoop { len: 768.., members } = &stage.kind {
                replace_loops(&program, members.iter().collect(), &mut |source| {
                    catalog.add(source, options);
                    None
                });
            }
        }
    }
    let cases = (0..catalog.0.len()).map(|index| {
        format!("    case {index}: return run_thin_loop<ThinLoop{index}>(instruction, range);\n")
    });
    catalog.format_file("thin_loop.cuh", "ThinLoop", |_| String::new())
        + "\ninline void dispatch_thin_loop(const Instruction &instruction, Range range) {\n"
        + &format!("    switch (instruction.depth) {{\n{}    }}\n}}\n", String::from_iter(cases))
}

#[test]
fn the_generated_loops_are_current() {
    let files =
        [("generated_loops.cu", generate_wide_loops()), ("generated_thin_loops.cuh", generate_thin_loops())];
    for (name, expected) in files {
        let path = format!("{}/src/backend/cuda/kernels/{name}", env!("CARGO_MANIFEST_DIR"));
        if std::fs::read_to_string(&path).unwrap() != expected {
            assert!(
                std::env::var_os("NYSTEP_UPDATE_LOOPS").is_some(),
                "{path} is stale: run scripts/build-ptx"
            );
            std::fs::write(path, expected).unwrap();
        }
    }
}

#[test]
fn other_shapes_need_no_other_loops() {
    for (options, target, _) in CONFIGURATIONS {
        for shape in [[768, 768], [904, 3616], [256, 1024], [50257, 768]] {
            let program = build_program(options, shape, None);
            let program = narrow_arrays(&program, target);
            let expected: Vec<_> = list_runs(&program).into_iter().map(|(ops, _)| ops).collect();
            let actual: Vec<_> = find_loops(&program, target).into_values().map(|found| found.ops).collect();
            assert!(!actual.is_empty());
            assert_eq!(actual, expected, "{options} {shape:?}");
        }
    }
}
