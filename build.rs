//! Generates the C header, and the one that the CUDA kernels share with Rust. A test compares them with the
//! committed files, and a build with `NYSTEP_UPDATE_HEADER=1` replaces those.

use std::env;
use std::path::{Path, PathBuf};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    for path in [
        "src/ffi",
        "src/dtype.rs",
        "src/ir",
        "src/backend/decision.rs",
        "src/backend/cuda/abi.rs",
        "src/backend/cuda/cbindgen.toml",
    ] {
        println!("cargo::rerun-if-changed={path}");
    }
    println!("cargo::rerun-if-env-changed=NYSTEP_UPDATE_HEADER");
    // In the order of the header.
    let sources = [
        "codes",
        "guard",
        "handle",
        "step",
        "report",
        "checkpoint",
        "partition",
        "matrix",
        "eigen",
        "stream",
        "xla/mod",
    ]
    .map(|name| format!("src/ffi/{name}.rs"));
    generate_header("src/ffi/cbindgen.toml", &sources, "include/nystep.h")?;
    let sources =
        ["dtype", "ir/mod", "backend/decision", "backend/cuda/abi"].map(|name| format!("src/{name}.rs"));
    generate_header("src/backend/cuda/cbindgen.toml", &sources, "src/backend/cuda/kernels/abi.h")
}

fn generate_header(
    config_path: &str,
    sources: &[String],
    committed_path: &str,
) -> Result<(), Box<dyn std::error::Error>> {
    let builder = cbindgen::Builder::new().with_config(cbindgen::Config::from_file(config_path)?);
    let header = sources.iter().fold(builder, cbindgen::Builder::with_src).generate()?;
    let name = Path::new(committed_path).file_name().ok_or("the header path has no file name")?;
    header.write_to_file(PathBuf::from(env::var("OUT_DIR")?).join(name));
    if env::var_os("NYSTEP_UPDATE_HEADER").is_some() {
        header.write_to_file(committed_path);
    }
    Ok(())
}
