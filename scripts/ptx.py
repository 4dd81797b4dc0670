"""Compiles the kernels with NVRTC and ptxas. Run as a script, it rewrites the images that the library embeds."""

import ctypes
import hashlib
import locale
import re
import subprocess
import sysconfig
import tempfile
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

KERNELS = Path(__file__).resolve().parents[1] / "src/backend/cuda/kernels"
IMAGES = KERNELS.parent / "images"
NVIDIA = Path(sysconfig.get_path("purelib")) / "nvidia"
# For each architecture, the oldest assembler that has it here. A driver needs at least its assembler's major version.
ASSEMBLERS = {"sm_80": "cuda_nvcc", "sm_90": "cuda_nvcc", "sm_100": "cu13", "sm_120": "cu13"}
OPTIONS = ["--gpu-architecture=compute_80", "--std=c++17", "--device-as-default-execution-space"]
SPILL_LIMITS = {"matrix_norms_f32|update_tf32|multiply_tilesIf": 32, r"loop_\d": 96, "project_tf32": 160}
"""In bytes, for sm_90. The projection's spills are outside its inner loop. One undefined register array in `sweep`
makes its products spill."""


def hash_sources() -> str:
    """Returns the contents of images/sources.sha256. NVRTC's output varies from run to run, so it is not hashed."""
    sources = [path.read_bytes() for path in sorted(KERNELS.iterdir()) if path.suffix in (".cu", ".cuh", ".h")]
    return hashlib.sha256(repr((OPTIONS, ASSEMBLERS, sources)).encode()).hexdigest() + "\n"


def compile_ptx() -> tuple[str, str]:
    """The PTX and the compiler's messages. An old compiler is used, since a driver loads no PTX newer than itself."""
    ctypes.CDLL(str(NVIDIA / "cuda_nvrtc/lib/libnvrtc-builtins.so.12.2"))
    nvrtc, program = ctypes.CDLL(str(NVIDIA / "cuda_nvrtc/lib/libnvrtc.so.12")), ctypes.c_void_p()

    def get_output(kind: str) -> str:
        size = ctypes.c_size_t()
        getattr(nvrtc, f"nvrtcGet{kind}Size")(program, ctypes.byref(size))
        buffer = ctypes.create_string_buffer(size.value)
        getattr(nvrtc, f"nvrtcGet{kind}")(program, buffer)
        return buffer.value.decode()

    source = (KERNELS / "kernels.cu").read_bytes()
    assert nvrtc.nvrtcCreateProgram(ctypes.byref(program), source, b"kernels.cu", 0, None, None) == 0
    options = [option.encode() for option in (*OPTIONS, f"--include-path={KERNELS}")]
    # NVRTC leaves the process in the C locale.
    saved_locale = locale.setlocale(locale.LC_ALL)
    status = nvrtc.nvrtcCompileProgram(program, len(options), (ctypes.c_char_p * len(options))(*options))
    locale.setlocale(locale.LC_ALL, saved_locale)
    assert status == 0, get_output("ProgramLog")
    return get_output("PTX"), get_output("ProgramLog")


def assemble(text: str, architecture: str) -> tuple[bytes, str]:
    """The machine code, and ptxas's report of each kernel's registers and spills."""
    with tempfile.TemporaryDirectory() as directory:
        source, cubin = Path(directory, "kernels.ptx"), Path(directory, "kernels.cubin")
        source.write_text(text)
        command: list[Path | str] = [
            NVIDIA / ASSEMBLERS[architecture] / "bin/ptxas",
            "--verbose",
            f"--gpu-name={architecture}",
            source,
            "-o",
            cubin,
        ]
        report = subprocess.run(command, check=True, capture_output=True, text=True).stderr
        return cubin.read_bytes(), report


def read_image(name: str) -> bytes:
    return zlib.decompress((IMAGES / f"{name}.zlib").read_bytes())


def read_ptx() -> str:
    return read_image("ptx").decode().removesuffix("\0")


def parse_resources(report: str) -> dict[str, tuple[int | None, int]]:
    """The registers and spilled bytes of each kernel. A function that is not inlined has only the latter."""
    matches = re.findall(r"properties for (\w+)\n.* (\d+) bytes spill stores.*(?:\n.*Used (\d+) registers)?", report)
    return {name: (int(registers) if registers else None, int(spilled)) for name, spilled, registers in matches}


def check_spills(report: str) -> None:
    """Raises if a full-size pass spills more than `SPILL_LIMITS` allows."""
    resources = parse_resources(report)
    for pattern, limit in SPILL_LIMITS.items():
        spilled, name = max((spilled, name) for name, (_, spilled) in resources.items() if re.search(pattern, name))
        if spilled > limit:
            raise ValueError(f"{name} spills {spilled} bytes; the limit is {limit}")


def write_images() -> None:
    text, messages = compile_ptx()
    assert not messages, messages
    with ThreadPoolExecutor() as pool:
        results = dict(zip(ASSEMBLERS, pool.map(lambda name: assemble(text, name), ASSEMBLERS), strict=True))
    check_spills(results["sm_90"][1])
    images = {architecture: image for architecture, (image, _) in results.items()}
    for name, image in (images | {"ptx": text.encode() + b"\0"}).items():
        (IMAGES / f"{name}.zlib").write_bytes(zlib.compress(image, 9))
    (IMAGES / "sources.sha256").write_text(hash_sources())


if __name__ == "__main__":
    write_images()
