"""Builds from source in the configurations that scripts/test leaves out."""

import platform
import re
import sys
import sysconfig

import pytest
from release_support import ROOT, run_command, run_julia_example

BUILD_DIRECTORY = ROOT / "target/release-tests"
OLDEST_LIBTORCH = "2.11.0"


@pytest.fixture(scope="module")
def cpu_only_build():
    build = BUILD_DIRECTORY / "cpu-only"
    options = [f"-DNYSTEP_{feature}=OFF" for feature in ("CUDA", "EIGEN", "XLA")]
    run_command("cmake", "-S", ROOT, "-B", build, *options)
    run_command("cmake", "--build", build)
    return build


def link_program(source, library, output):
    flags = ["-O2", "-s", "-Wl,--gc-sections", f"-I{ROOT}/include"]
    run_command("cc", *flags, ROOT / source, library, "-lpthread", "-lm", "-ldl", "-o", output)
    return output


@pytest.mark.xfail(platform.machine() == "x86_64", reason="docs/platforms.md has the size and its cause", strict=True)
def test_the_cpu_only_optimizer_adds_under_3_mb(cpu_only_build, tmp_path):
    static_bytes, shared_bytes = (
        link_program("examples/c/train.c", cpu_only_build / name, tmp_path / "train").stat().st_size
        for name in ("libnystep.a", "libnystep.so")
    )
    assert static_bytes - shared_bytes < 3e6


def test_a_cpu_only_build_steps_and_rejects_the_other_features(cpu_only_build, tmp_path):
    program = link_program("tests/c/portable.c", cpu_only_build / "libnystep.a", tmp_path / "portable")
    run_command(program, "round-trip")
    assert "needs the feature cuda" in run_command(program, "cuda-error")
    symbols = run_command("nm", "--dynamic", "--defined-only", cpu_only_build / "libnystep.so")
    assert "nys_step" in symbols and not re.search("nys_(eigs|nystrom|stream|xla)", symbols)


@pytest.mark.parametrize("feature", ["cuda", "eigen", "xla"])
def test_each_feature_compiles_alone(feature):
    features = ["--no-default-features", "--features", feature]
    run_command("cargo", "clippy", "--release", "--locked", *features, "--", "--deny", "warnings", cwd=ROOT)


def test_julia_adds_the_package_from_a_git_url(tmp_path):
    revision = run_command("git", "rev-parse", "HEAD", cwd=ROOT).strip()
    run_command("git", "init", "--initial-branch=main", tmp_path / "repository")
    run_command("git", "pull", ROOT, revision, cwd=tmp_path / "repository")
    statement = f'Pkg.add(url="file://{tmp_path}/repository", subdir="bindings/julia")'
    assert run_julia_example(statement, tmp_path, has_cargo=True).is_relative_to(tmp_path / "depot/packages")


def test_the_candle_example_learns():
    output = run_command("cargo", "run", cwd=ROOT / "examples/candle")
    first_loss, last_loss = map(float, re.search(r"nystep: loss (\S+) to (\S+)", output).groups())
    assert last_loss < 0.02 * first_loss


def test_the_oldest_libtorch(cpu_only_build, tmp_path):
    """Its CUDA libraries are those of the running Python's PyTorch."""
    packages = BUILD_DIRECTORY / f"torch-{OLDEST_LIBTORCH}"
    pip_options = ["--no-deps", "--no-compile", "--target", packages]
    if not packages.exists():
        run_command(sys.executable, "-m", "pip", "install", *pip_options, f"torch=={OLDEST_LIBTORCH}")
        (packages / "nvidia").symlink_to(f"{sysconfig.get_path('purelib')}/nvidia")
    torch = packages / "torch"
    includes = [f"-I{ROOT}/include", f"-I{torch}/include", f"-I{torch}/include/torch/csrc/api/include"]
    libraries = [f"-L{torch}/lib", f"-Wl,-rpath,{torch}/lib", "-ltorch_cpu", "-lc10", cpu_only_build / "libnystep.a"]
    run_command("c++", "-std=c++20", *includes, ROOT / "tests/cpp/libtorch.cpp", *libraries, "-o", tmp_path / "checks")
    assert run_command(tmp_path / "checks", "all", cwd=tmp_path) == ""
