//! The embedded kernels.

use std::ffi::{CStr, CString};

use crate::backend::cuda::abi;
use crate::error::{Result, error};

/// The driver, in its own numbering, from which the machine code for Blackwell loads.
const BLACKWELL_CODE_DRIVER: i32 = 13000;

/// The image to load for a device's major compute capability: machine code if there is any that the driver accepts,
/// and otherwise PTX, which the driver compiles.
pub fn get_image(capability: i32, driver_version: i32) -> Result<Vec<u8>> {
    let compressed: &[u8] = match (capability, driver_version >= BLACKWELL_CODE_DRIVER) {
        (8, _) => include_bytes!("../images/sm_80.zlib"),
        (9, _) => include_bytes!("../images/sm_90.zlib"),
        (10, true) => include_bytes!("../images/sm_100.zlib"),
        (12, true) => include_bytes!("../images/sm_120.zlib"),
        _ => include_bytes!("../images/ptx.zlib"),
    };
    miniz_oxide::inflate::decompress_to_vec_zlib(compressed)
        .map_err(|cause| error!(Device, "cannot decompress the embedded kernels: {cause}"))
}

macro_rules! kernels {
    ($($kernel:ident: $name:literal $shared:expr,)*) => {
        /// In the order in which the dispatcher prefers them.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
        pub enum Kernel {
            $($kernel,)*
            /// The wide loop with this index in `kernels/generated_loops.cu`.
            Loop(usize),
        }

        /// The name and the dynamic shared memory of each kernel that is not a loop.
        const KERNELS: &[(&CStr, usize)] = &[$(($name, $shared)),*];

        impl Kernel {
            /// Its index in [`list_kernels`], and its dynamic shared memory.
            pub fn get_index_and_shared_bytes(self) -> (usize, usize) {
                enum Index { $($kernel),* }
                match self {
                    $(Self::$kernel => (Index::$kernel as usize, $shared),)*
                    Self::Loop(index) => (KERNELS.len() + index, 0),
                }
            }
        }
    };
}

/// The source of each wide loop, from its index on.
pub fn list_loop_sources() -> impl Iterator<Item = &'static str> {
    include_str!("../kernels/generated_loops.cu").split("struct Loop").skip(1)
}

/// Each kernel's name and dynamic shared memory.
pub fn list_kernels() -> impl Iterator<Item = (CString, usize)> {
    let loops = (0..list_loop_sources().count())
        .map(|index| (CString::new(format!("loop_{index}")).expect("the name has no NUL"), 0));
    KERNELS.iter().map(|&(name, shared)| (name.to_owned(), shared)).chain(loops)
}

kernels! {
    AdamF32: c"adam_f32" 0,
    AdamF64: c"adam_f64" 0,
    MomentumF32: c"momentum_f32" 0,
    MomentumF64: c"momentum_f64" 0,
    TotalNormF32: c"total_norm_f32" 0,
    TotalNormF64: c"total_norm_f64" 0,
    MatrixNormsF32: c"matrix_norms_f32" abi::NORM_SHARED,
    MatrixNormsF64: c"matrix_norms_f64" abi::NORM_SHARED,
    Mirror: c"mirror" 0,
    Sweep: c"sweep" 0,
    Eigen: c"eigen" abi::EIGEN_SHARED,
    ProjectTf32: c"project_tf32" abi::PROJECT_SHARED,
    ProjectF32: c"project_f32" abi::PROJECT_SHARED,
    ProjectF64: c"project_f64" abi::PROJECT_SHARED,
    UpdateTf32: c"update_tf32" abi::UPDATE_F32_SHARED,
    UpdateF32: c"update_f32" abi::UPDATE_F32_SHARED,
    UpdateF64: c"update_f64" 0,
    ScanState: c"scan_state" 0,
    ReduceNorms: c"reduce_norms" 0,
    DecideStep: c"decide_step" 0,
    CommitCounters: c"commit_counters" 0,
    Upload: c"upload" 0,
    WriteCopy: c"write_copy" 0,
}
