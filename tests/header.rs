//! The committed headers are the ones that the sources generate.

macro_rules! assert_current {
    ($directory:literal, $name:literal) => {
        let committed = include_str!(concat!("../", $directory, $name));
        assert!(
            committed == include_str!(concat!(env!("OUT_DIR"), $name)),
            concat!($directory, $name, " is stale: run NYSTEP_UPDATE_HEADER=1 cargo build --release")
        );
    };
}

#[test]
fn the_headers_are_current() {
    assert_current!("include", "/nystep.h");
    assert_current!("src/backend/cuda/kernels", "/abi.h");
}
