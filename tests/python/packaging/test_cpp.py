"""The installed package, as C, C++ and libtorch programs outside the checkout use it."""

import os
import re
import shutil
import subprocess
import tomllib

import pytest
import torch

from native import (
    CARGO_TARGET_OPTION,
    ROOT,
    VALGRIND,
    WARNING_FLAGS,
    build_with_cmake,
    compile_program,
    get_install_prefix,
    get_link_flags,
    run_command,
    run_pkg_config,
)

PROGRAMS = ["optimizer", "eigs"]
each_link_kind = pytest.mark.parametrize("kind", ["shared", "static"])


def parse_losses(output):
    return [float(loss) for loss in re.findall(r"loss (\S+)", output)]


def needs_shared_nystep(program):
    return "[libnystep.so.0]" in run_command("readelf", "--dynamic", program)


def test_the_installed_files():
    version = tomllib.loads((ROOT / "Cargo.toml").read_text())["package"]["version"]
    library = get_install_prefix() / "lib/libnystep.so"
    assert library.resolve().name == f"libnystep.so.{version}" and run_pkg_config("--modversion") == [version]
    assert "soname: [libnystep.so.0]" in run_command("readelf", "--dynamic", library)
    declared = set(
        re.findall(r"^[\w *]*\b(nys_\w+)\((?!\*)", (ROOT / "include/nystep.h").read_text("utf-8"), re.MULTILINE)
    )
    for path, symbol_option in [(library, "--dynamic"), (library.with_suffix(".a"), "--extern-only")]:
        assert (
            set(re.findall(r"^\w+ \w (\S+)$", run_command("nm", "--defined-only", symbol_option, path), re.MULTILINE))
            == declared
        )
    for path in [*get_install_prefix().rglob("*.cmake"), *get_install_prefix().rglob("*.pc")]:
        assert str(ROOT) not in path.read_text("utf-8") and str(get_install_prefix().parent) not in path.read_text(
            "utf-8"
        )


@each_link_kind
@pytest.mark.parametrize("compiler", ["gcc", "clang"])
def test_a_flat_c99_trainer_learns_in_f32_and_with_master_weights(compiler, kind, tmp_path):
    program = compile_program(compiler, "examples/c/flat.c", tmp_path / "flat", "-O1", kind=kind)
    assert needs_shared_nystep(program) == (kind == "shared")
    for output in (run_command(program), run_command(program, "mixed")):
        assert parse_losses(output)[-1] < 1e-3 * parse_losses(output)[0]
        assert re.search(r"qkvw .* clean +2 of 96x32", output) and re.search(r"qkvb .* adamw", output)


@pytest.fixture(scope="module", params=["g++", "clang++"])
def programs(request, tmp_path_factory):
    """A directory that holds each test program, linked with each kind of library."""
    directory, compiler = tmp_path_factory.mktemp("checks"), request.param
    flags = ["-std=c++17", *WARNING_FLAGS, "-Wshadow", "-Wconversion", *run_pkg_config("--cflags")]
    for name in PROGRAMS:
        run_command(compiler, *flags, "-c", ROOT / f"tests/cpp/{name}.cpp", cwd=directory)
        for kind in ("shared", "static"):
            run_command(compiler, f"{name}.o", *get_link_flags(kind), "-o", f"{name}-{kind}", cwd=directory)
    return directory


@each_link_kind
@pytest.mark.parametrize("name", PROGRAMS)
def test_the_cpp_interface(programs, name, kind, tmp_path):
    checks = run_command(programs / f"{name}-{kind}").split()
    assert len(checks) > 5
    for check in checks:
        assert run_command(programs / f"{name}-{kind}", check, cwd=tmp_path) == ""


@pytest.mark.parametrize("programs", ["g++"], indirect=True)
@pytest.mark.parametrize(("name", "check"), [("optimizer", "all"), ("eigs", "validation"), ("eigs", "tiles")])
def test_nothing_leaks(programs, name, check, tmp_path):
    run_command(*VALGRIND, programs / f"{name}-shared", check, cwd=tmp_path)


def test_the_static_library_links_into_a_shared_object(tmp_path):
    flags = ["-shared", "-fPIC", "-Dmain=train", "-Wl,-z,defs", "-Wl,-z,text", "-Wl,--exclude-libs,libnystep.a"]
    plugin = compile_program("cc", "examples/c/flat.c", tmp_path / "libplugin.so", *flags, kind="static")
    assert not needs_shared_nystep(plugin) and "nys_" not in run_command("nm", "--dynamic", plugin)
    (tmp_path / "main.c").write_text("int train(int, char **); int main(int n, char **a) { return train(n, a); }")
    run_command("cc", "main.c", plugin, cwd=tmp_path)
    assert parse_losses(run_command(tmp_path / "a.out"))[-1] < 0.1


def test_the_cpp_example_learns_and_resumes_exactly(tmp_path):
    source = shutil.copytree(ROOT / "examples/cpp", tmp_path / "source")
    options = [
        f"-DCMAKE_PREFIX_PATH={get_install_prefix()}",
        "-DCMAKE_BUILD_TYPE=Release",
        "-DCMAKE_CXX_COMPILER=clang++",
    ]
    program = build_with_cmake(source, tmp_path / "build", *options) / "train"
    uninterrupted, interrupted = tmp_path / "whole", tmp_path / "broken"
    expected = parse_losses(run_command(program, uninterrupted))
    assert expected[-1] < 0.02 * expected[0]
    assert [
        loss for last in (137, 300, 600) for loss in parse_losses(run_command(program, interrupted, last))
    ] == expected
    assert interrupted.read_bytes() == uninterrupted.read_bytes()

    interrupted.write_bytes(uninterrupted.read_bytes()[:-5])
    failed_process = subprocess.run([program, interrupted], capture_output=True, text=True)
    assert failed_process.returncode == 1 and "truncated" in failed_process.stderr


@pytest.mark.parametrize(
    "import_command",
    [
        "find_package(nystep 0.1 REQUIRED)",
        f'add_subdirectory("{ROOT}" nystep)',
        """
        include(FetchContent)
        FetchContent_Declare(nystep GIT_REPOSITORY /path/or/url/of/nystep GIT_TAG main)
        FetchContent_MakeAvailable(nystep)
        """,
    ],
    ids=["find_package", "add_subdirectory", "FetchContent"],
)
def test_a_cmake_project_in_c_links_both_targets(import_command, tmp_path):
    programs = "".join(
        f'add_executable({kind} "{ROOT}/examples/c/flat.c")\ntarget_link_libraries({kind} PRIVATE nystep::{kind} m)\n'
        for kind in ("shared", "static")
    )
    (tmp_path / "CMakeLists.txt").write_text(
        f"cmake_minimum_required(VERSION 3.22)\nproject(c C)\n{import_command}\n{programs}install(TARGETS shared)"
    )
    # A clone would be compiled from scratch, which takes a minute or two.
    options = [
        f"-DCMAKE_PREFIX_PATH={get_install_prefix()}",
        f"-DFETCHCONTENT_SOURCE_DIR_NYSTEP={ROOT}",
        CARGO_TARGET_OPTION,
    ]
    build = build_with_cmake(tmp_path, tmp_path / "build", *options)
    assert needs_shared_nystep(build / "shared") and not needs_shared_nystep(build / "static")
    output = run_command(build / "shared")
    assert output == run_command(build / "static") != ""

    if "find_package" not in import_command:
        run_command("cmake", "--install", build, "--prefix", tmp_path / "first")
        shutil.rmtree(build)
        prefix = (tmp_path / "first").rename(tmp_path / "moved")
        assert run_command(prefix / "bin/shared") == output and not (prefix / "include").exists()


@pytest.fixture(scope="module")
def libtorch(tmp_path_factory):
    """Builds the example and the checks in one project, so that they compile in parallel."""
    directory = tmp_path_factory.mktemp("libtorch")
    source = shutil.copytree(ROOT / "examples/libtorch", directory / "source")
    with open(source / "CMakeLists.txt", "a") as project:
        project.write(f'add_executable(checks "{ROOT}/tests/cpp/libtorch.cpp")\n')
        project.write("target_link_libraries(checks PRIVATE torch nystep::static)\n")
    return build_with_cmake(
        source, directory / "build", f"-DCMAKE_PREFIX_PATH={get_install_prefix()};{torch.utils.cmake_prefix_path}"
    )


def test_the_libtorch_example_learns(libtorch):
    adamw, clean = parse_losses(run_command(libtorch / "train_torch", env=os.environ | {"OMP_NUM_THREADS": "1"}))
    assert adamw < 0.5 and clean < 0.5


def test_the_libtorch_optimizer(libtorch):
    assert run_command(libtorch / "checks", "all") == ""


@pytest.mark.skipif(not torch.cuda.is_available(), reason="it needs a GPU")
def test_the_libtorch_optimizer_on_cuda(libtorch):
    assert run_command(libtorch / "checks", "cuda") == ""
