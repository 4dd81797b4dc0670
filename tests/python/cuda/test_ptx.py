"""The checks of the CUDA backend that need no driver."""

import ctypes.util
import re
import subprocess
from pathlib import Path

import pytest

import ptx
from capi import ROOT, Optimizer, lib
from support import assert_rejected

HAS_DRIVER = ctypes.util.find_library("cuda") is not None


def test_the_embedded_images_were_made_from_the_current_sources():
    is_current = (ptx.IMAGES / "sources.sha256").read_text() == ptx.hash_sources()
    assert is_current, "src/backend/cuda/images is stale: run scripts/build-ptx"
    kernels = re.findall(r"^KERNEL\((\w+)", "".join(map(Path.read_text, ptx.KERNELS.glob("*.cu"))), re.MULTILINE)
    assert sorted(re.findall(r"\.entry (\w+)", ptx.read_ptx())) == sorted(kernels) != []
    for architecture in ptx.ASSEMBLERS:
        image = ptx.read_image(architecture)
        assert all(f".text.{kernel}\0".encode() in image for kernel in kernels)


def test_the_ptx_has_no_atomics():
    assert not {"atom", "red"} & {word.split(".")[0] for word in ptx.read_ptx().split()}


def test_the_kernel_build_rejects_spills():
    def format_report(spilled_bytes):
        kernels = {"update_tf32": spilled_bytes, "loop_3": 0, "project_tf32": 0}
        return "".join(
            f"Function properties for {name}\n    0 bytes stack frame, {count} bytes spill stores\n"
            for name, count in kernels.items()
        )

    ptx.check_spills(format_report(32))
    with pytest.raises(ValueError, match="update_tf32 spills 36 bytes"):
        ptx.check_spills(format_report(36))


@pytest.mark.skipif(HAS_DRIVER, reason="this machine has a driver")
@pytest.mark.parametrize("name", ["cuda", "cuda:1"])
def test_a_missing_driver_is_reported(name):
    with assert_rejected(lib.NYS_UNSUPPORTED, "device=cuda", "driver is missing"):
        Optimizer(device=name)


@pytest.mark.parametrize("name", ["gpu", "cuda:", "cuda:-1", "cpu:0", "cuda:1:2"])
def test_invalid_device_names_are_rejected(name):
    with assert_rejected(lib.NYS_INVALID_OPTION, "cpu, cuda or cuda:N"):
        Optimizer(device=name)


def test_the_cuda_example_builds_and_reports_a_missing_driver(tmp_path):
    toolkit, sources = ptx.NVIDIA / "cu13", [ROOT / "examples/cuda/train.cu", ROOT / "target/lib/libnystep.a"]
    flags = ["-std=c++17", "-arch=sm_80", "-Werror=all-warnings", f"-I{ROOT}/include", f"-L{toolkit}/lib"]
    subprocess.run([toolkit / "bin/nvcc", *flags, *sources, "-o", tmp_path / "train"], check=True)
    process = subprocess.run([tmp_path / "train"], capture_output=True, text=True)
    assert process.returncode == 0 if HAS_DRIVER else "driver is missing" in process.stderr
