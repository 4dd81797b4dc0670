"""The built libraries as a C or C++ program uses them, and the examples."""

import os
import platform
import re
import subprocess
import xml.etree.ElementTree as ElementTree

import pytest
import torch

from capi import ROOT, ffi, lib
from native import VALGRIND, WARNING_FLAGS, run_command
from support import compute_relative_error

LIBRARY_DIRECTORY = ROOT / "target/lib"
RECORDED_ABI = ROOT / "tests/fixtures/abi.txt"


def build_program(source, directory):
    flags = ["-std=c99", "-O2", "-g", *WARNING_FLAGS, f"-I{ROOT}/include"]
    run_command(
        "cc",
        *flags,
        ROOT / source,
        LIBRARY_DIRECTORY / "libnystep.a",
        "-lpthread",
        "-lm",
        "-ldl",
        "-o",
        directory / "program",
    )
    return directory / "program"


@pytest.fixture(scope="module")
def portable_program(tmp_path_factory):
    return build_program("tests/c/portable.c", tmp_path_factory.mktemp("portable"))


@pytest.fixture(scope="module")
def process_program(tmp_path_factory):
    return build_program("tests/c/process.c", tmp_path_factory.mktemp("process"))


@pytest.mark.parametrize("check", ["round-trip", "float-mode", "files"])
def test_in_a_c_program(portable_program, check, tmp_path):
    assert run_command(portable_program, check, cwd=tmp_path) == ""


@pytest.mark.parametrize("check", ["fork", "threads", "out-of-memory", "interrupted-save"])
def test_in_a_linux_process(process_program, check, tmp_path):
    assert run_command(process_program, check, tmp_path / "checkpoint") == ""


def test_valgrind_reports_no_error(portable_program):
    run_command(*VALGRIND, portable_program, "round-trip")


@pytest.mark.skipif(platform.machine() != "x86_64", reason="it emulates older x86 processors")
@pytest.mark.parametrize("processor", ["Nehalem", "Haswell"], ids=["no AVX", "AVX2"])
def test_older_processors_get_the_same_results(portable_program, processor):
    native, emulated = (
        run_command(*prefix, portable_program, "print").splitlines()
        for prefix in ([], ["qemu-x86_64", "-cpu", processor])
    )
    assert len(native) == 6
    for native_line, emulated_line in zip(native, emulated, strict=True):
        assert (
            compute_relative_error(
                *(torch.tensor([float(word) for word in line.split()]) for line in (native_line, emulated_line))
            )
            < 2e-3
        )


@pytest.mark.parametrize(
    ("library", "symbol_option"), [("libnystep.so", "--dynamic"), ("libnystep.a", "--extern-only")]
)
def test_the_libraries_export_the_headers_functions_and_nothing_else(library, symbol_option):
    exported = re.findall(
        r"^\w+ \w (\S+)$", run_command("nm", "--defined-only", symbol_option, LIBRARY_DIRECTORY / library), re.MULTILINE
    )
    assert sorted(exported) == sorted(name for name in dir(lib) if name.startswith("nys_"))


def describe_abi():
    """Returns one line for each constant, signature and struct layout that a compiled caller depends on."""
    entries = {f"sizeof nys_error = {ffi.sizeof('nys_error')}"}
    for name in dir(lib):
        entries.add(
            f"{name} = {getattr(lib, name)}" if name.isupper() else f"{name}: {ffi.typeof(getattr(lib, name)).cname}"
        )
    for name in set(ffi.list_types()[1]) - {"nys_optimizer", "nys_stream"}:
        entries |= {f"{name}.{key} @ {field.offset}: {field.type.cname}" for key, field in ffi.typeof(name).fields}
    return entries


def test_the_abi_only_grows():
    recorded = set(RECORDED_ABI.read_text().splitlines())
    assert not recorded - describe_abi(), "these were changed or removed"
    if os.environ.get("NYSTEP_UPDATE_ABI"):
        RECORDED_ABI.write_text("".join(f"{entry}\n" for entry in sorted(describe_abi())))
    assert not describe_abi() - set(RECORDED_ABI.read_text().splitlines()), "record additions with NYSTEP_UPDATE_ABI=1"


def test_structs_have_no_padding():
    """The library requires the unknown bytes of a newer caller's struct to be zero."""
    for name in set(ffi.list_types()[1]) - {"nys_optimizer", "nys_stream"}:
        assert sum(ffi.sizeof(field.type) for _, field in ffi.typeof(name).fields) == ffi.sizeof(name)


def test_the_c_example_learns(tmp_path):
    output = run_command(build_program("examples/c/train.c", tmp_path), ROOT / "include/nystep.h")
    losses = [float(loss) for loss in re.findall(r"training loss (\S+)", output)]
    assert losses[-1] < 0.6 * losses[0] and "8 of 256x96" in output


def test_clean_reaches_a_lower_loss_than_adamw_in_the_main_example(tmp_path):
    output = run_command(ROOT / "target/release/examples/train", "--rates=0.004", "--steps=150", cwd=tmp_path)
    (adamw_loss, adamw_state), (clean_loss, clean_state), (polar_loss, polar_state) = (
        map(float, re.search(rf"^{rule} +\S+ +(\S+) +(\S+)", output, re.MULTILINE).groups())
        for rule in ("adamw", "clean", "clean-polar")
    )
    assert clean_loss < adamw_loss < 2.5 and clean_state < adamw_state / 2
    assert polar_loss < adamw_loss and polar_state < clean_state
    assert (tmp_path / "loss.svg").read_text().count("<polyline") > 2


def test_the_main_example_takes_a_file_and_escapes_its_name(tmp_path):
    name, example = "<b>&notes.txt", ROOT / "target/release/examples/train"
    (tmp_path / name).write_text("a few words of text\n" * 2000)
    run_command(example, name, "--steps=3", cwd=tmp_path)
    assert name in "".join(ElementTree.parse(tmp_path / "loss.svg").getroot().itertext())
    (tmp_path / name).write_text("a few words of text\n" * 2000, encoding="utf-16")
    failed_process = subprocess.run([example, name], capture_output=True, text=True, cwd=tmp_path)
    assert failed_process.returncode == 1 and name in failed_process.stderr and "UTF-8" in failed_process.stderr
