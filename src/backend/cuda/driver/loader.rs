//! Finds the driver, cuBLAS and cuSOLVER, and calls their functions.
//!
//! cudarc supplies the declarations, but not the symbols: its loader tries the unversioned name first, which finds a
//! toolkit's stub driver, or a second cuBLAS beside the one that the framework has loaded.

use std::collections::BTreeSet;
use std::env;
use std::ffi::c_void;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use libloading::Library;

use crate::error::{Result, error};
use crate::memory::Address;

/// The environment variable with directories that are searched before all else, separated as in `PATH`.
const PATH_VARIABLE: &str = "NYSTEP_CUDA_LIBRARY_PATH";

pub struct SharedLibrary {
    /// Its file names, best first, each with the minimum driver version that it runs on.
    names: &'static [(&'static str, i32)],
    /// The directories of pip's packages that hold it, relative to `site-packages`.
    pip_directories: &'static [&'static str],
    /// It is never unloaded.
    handle: OnceLock<Library>,
}

pub static DRIVER: SharedLibrary = SharedLibrary::new(platform::DRIVER_NAMES, &[]);
pub static CUBLAS: SharedLibrary =
    SharedLibrary::new(platform::CUBLAS_NAMES, &["nvidia/cu13/lib", "nvidia/cublas/lib"]);
pub static CUSOLVER: SharedLibrary =
    SharedLibrary::new(platform::CUSOLVER_NAMES, &["nvidia/cu13/lib", "nvidia/cusolver/lib"]);

impl SharedLibrary {
    const fn new(names: &'static [(&'static str, i32)], pip_directories: &'static [&'static str]) -> Self {
        Self { names, pip_directories, handle: OnceLock::new() }
    }

    /// Returns whether the library is available. It comes from the first that has it of [`PATH_VARIABLE`], the
    /// libraries that the process has loaded, pip's packages, and the system loader's path.
    pub fn load(&self, driver_version: i32) -> bool {
        if self.handle.get().is_some() {
            return true;
        }
        let names = || {
            self.names
                .iter()
                .filter(|(_, min_version)| *min_version <= driver_version)
                .map(|(name, _)| Path::new(name))
        };
        let open_in = |directory: PathBuf| names().find_map(|name| platform::open(&directory.join(name)));
        let open_configured = || {
            let directories = env::var_os(PATH_VARIABLE)?;
            env::split_paths(&directories)
                .filter(|directory| !directory.as_os_str().is_empty())
                .find_map(open_in)
        };
        let open_from_pip = || {
            let roots = list_site_packages();
            let directories =
                roots.iter().flat_map(|root| self.pip_directories.iter().map(|path| root.join(path)));
            directories.into_iter().find_map(open_in)
        };
        let handle = open_configured()
            .or_else(|| names().find_map(platform::open_if_loaded))
            .or_else(open_from_pip)
            .or_else(|| names().find_map(platform::open));
        handle.map(|handle| self.handle.get_or_init(|| handle)).is_some()
    }

    /// The function `name`, whose address is kept in `cache`.
    ///
    /// # Safety
    /// The second argument must have the signature that the library's function has.
    pub unsafe fn find_function<F: Signature>(
        &self,
        cache: &OnceLock<Address>,
        _: F,
        name: &str,
    ) -> Result<F::Foreign> {
        let find_address = || {
            // SAFETY: the symbol is read only as an address, and the library is never unloaded.
            let address = Address::from_ptr(*unsafe { self.handle.get()?.get::<*const c_void>(name) }.ok()?);
            (!address.is_null()).then(|| cache.get_or_init(|| address))
        };
        let missing = || error!(Unsupported, "{} has no function {name}", self.names[self.names.len() - 1].0);
        let address = cache.get().or_else(find_address).ok_or_else(missing)?;
        // SAFETY: the caller guarantees this function's preconditions. A function pointer has the size of an address.
        Ok(unsafe { std::mem::transmute_copy(&address.0) })
    }
}

#[cfg(unix)]
mod platform {
    use libloading::os::unix::{self, RTLD_LAZY, RTLD_LOCAL};

    use super::{Library, Path};

    pub const DRIVER_NAMES: &[(&str, i32)] = &[("libcuda.so.1", 0), ("libcuda.so", 0)];
    pub const CUBLAS_NAMES: &[(&str, i32)] =
        &[("libcublas.so.13", 13000), ("libcublas.so.12", 0), ("libcublas.so", 0)];
    pub const CUSOLVER_NAMES: &[(&str, i32)] =
        &[("libcusolver.so.12", 13000), ("libcusolver.so.11", 0), ("libcusolver.so", 0)];

    pub fn open(path: &Path) -> Option<Library> {
        // SAFETY: NVIDIA's libraries may be loaded at any time.
        unsafe { Library::new(path) }.ok()
    }

    pub fn open_if_loaded(name: &Path) -> Option<Library> {
        // SAFETY: nothing is loaded, so no initializer runs.
        let library = unsafe { unix::Library::open(Some(name), RTLD_LAZY | RTLD_LOCAL | libc::RTLD_NOLOAD) };
        library.ok().map(Library::from)
    }
}

#[cfg(windows)]
mod platform {
    use libloading::os::windows::{self, LOAD_WITH_ALTERED_SEARCH_PATH};

    use super::{Library, Path};

    pub const DRIVER_NAMES: &[(&str, i32)] = &[("nvcuda.dll", 0)];
    pub const CUBLAS_NAMES: &[(&str, i32)] = &[("cublas64_13.dll", 13000), ("cublas64_12.dll", 0)];
    pub const CUSOLVER_NAMES: &[(&str, i32)] = &[("cusolver64_12.dll", 13000), ("cusolver64_11.dll", 0)];

    pub fn open(path: &Path) -> Option<Library> {
        // The flag finds a library's dependencies in its own directory, and is defined only for an absolute path.
        let flags = if path.is_absolute() { LOAD_WITH_ALTERED_SEARCH_PATH } else { 0 };
        // SAFETY: NVIDIA's libraries may be loaded at any time.
        unsafe { windows::Library::load_with_flags(path, flags) }.ok().map(Library::from)
    }

    pub fn open_if_loaded(name: &Path) -> Option<Library> {
        windows::Library::open_already_loaded(name).ok().map(Library::from)
    }
}

/// The Python package directories from which the process has mapped a file. Only Linux lists them.
fn list_site_packages() -> BTreeSet<PathBuf> {
    let maps = std::fs::read("/proc/self/maps").unwrap_or_default();
    let maps = String::from_utf8_lossy(&maps);
    let files = maps.lines().filter_map(|line| Some(Path::new(&line[line.find('/')?..])));
    let is_root = |path: &&Path| path.ends_with("site-packages") || path.ends_with("dist-packages");
    files.filter_map(|file| file.ancestors().find(is_root)).map(Path::to_path_buf).collect()
}

/// The type of one of cudarc's wrappers.
pub trait Signature {
    /// The type of the C function that it wraps.
    type Foreign: Copy;
}

macro_rules! implement_signatures {
    () => {
        impl<Output> Signature for unsafe fn() -> Output {
            type Foreign = unsafe extern "C" fn() -> Output;
        }
    };
    ($first:ident $($rest:ident)*) => {
        impl<Output, $first, $($rest),*> Signature for unsafe fn($first, $($rest),*) -> Output {
            type Foreign = unsafe extern "C" fn($first, $($rest),*) -> Output;
        }
        implement_signatures!($($rest)*);
    };
}
implement_signatures!(A B C D E F G H I J K L M N O P Q R S T U V W X);

macro_rules! infer_type {
    ($argument:expr) => {
        _
    };
}

/// Calls the function of `$library` that cudarc declares as `$declaration`, and returns its status. It fails if the
/// library has no such function.
macro_rules! call_function {
    ($library:ident, $declaration:path, $name:ident($($argument:expr),*)) => {{
        static CACHE: std::sync::OnceLock<$crate::memory::Address> = std::sync::OnceLock::new();
        let declaration: unsafe fn($($crate::backend::cuda::driver::loader::infer_type!($argument)),*) -> _ =
            $declaration;
        match $crate::backend::cuda::driver::loader::$library.find_function(&CACHE, declaration, stringify!($name)) {
            Ok(function) => Ok(function($($argument),*)),
            Err(cause) => Err(cause),
        }
    }};
}
pub(super) use {call_function, infer_type};
