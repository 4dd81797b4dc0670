"""Building and running native programs, against the package that CMake installs."""

import functools
import os
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[3]
WARNING_FLAGS = ["-Wall", "-Wextra", "-Wpedantic", "-Werror"]
VALGRIND = ["valgrind", "--error-exitcode=1", "--leak-check=full", "--errors-for-leak-kinds=definite,indirect"]
# Reuses the checkout's Cargo target directory, to avoid recompilation.
CARGO_TARGET_OPTION = f"-DNYSTEP_CARGO_TARGET_DIR={ROOT / 'target'}"


def run_command(*command, timeout=900, **arguments):
    command_line = [str(part) for part in command]
    result = subprocess.run(command_line, capture_output=True, text=True, timeout=timeout, **arguments)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def build_with_cmake(source, build, *options):
    warnings = " ".join(WARNING_FLAGS)
    run_command(
        "cmake", "-S", source, "-B", build, f"-DCMAKE_C_FLAGS={warnings}", f"-DCMAKE_CXX_FLAGS={warnings}", *options
    )
    run_command("cmake", "--build", build, "--parallel", "2")
    return build


@functools.cache
def _install_package():
    directory = tempfile.TemporaryDirectory(prefix="nystep-")
    build, original_prefix, moved_prefix = (Path(directory.name, name) for name in ("build", "first", "moved"))
    run_command(
        "cmake",
        "--install",
        build_with_cmake(ROOT, build, "-DCMAKE_INSTALL_LIBDIR=lib", CARGO_TARGET_OPTION),
        "--prefix",
        original_prefix,
    )
    shutil.rmtree(build)
    return directory, original_prefix.rename(moved_prefix)


def get_install_prefix():
    """Returns the prefix of the installed package, which is relocated and whose build directory is deleted."""
    return _install_package()[1]


def run_pkg_config(*arguments):
    environment = os.environ | {"PKG_CONFIG_PATH": str(get_install_prefix() / "lib/pkgconfig")}
    return shlex.split(run_command("pkg-config", *arguments, "nystep", env=environment))


def get_link_flags(kind):
    if kind == "shared":
        return [*run_pkg_config("--libs"), f"-Wl,-rpath,{get_install_prefix() / 'lib'}"]
    return ["-l:libnystep.a" if flag == "-lnystep" else flag for flag in run_pkg_config("--static", "--libs")]


def compile_program(compiler, source, output, *flags, kind="shared"):
    standard = "-std=c99" if Path(source).suffix == ".c" else "-std=c++17"
    includes = run_pkg_config("--cflags")
    run_command(
        compiler, standard, *WARNING_FLAGS, *includes, ROOT / source, *flags, *get_link_flags(kind), "-lm", "-o", output
    )
    return output
