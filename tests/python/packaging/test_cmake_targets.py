"""The Rust target that CMake selects for each platform."""

import subprocess

import pytest

from native import ROOT

LINUX = "CMAKE_SYSTEM_NAME=Linux CMAKE_CROSSCOMPILING=1"
MACOS = "CMAKE_SYSTEM_NAME=Darwin APPLE=1"
WINDOWS = "CMAKE_SYSTEM_NAME=Windows WIN32=1"
PROCESSOR = "CMAKE_SYSTEM_PROCESSOR"


def get_target_triple(variables, directory):
    script = directory / "triple.cmake"
    script.write_text(
        f'include("{ROOT}/bindings/cpp/target_triple.cmake")\n'
        'nystep_get_target_triple(x86_64-unknown-linux-musl triple)\nmessage("${triple}")'
    )
    options = [f"-D{variable}" for variable in variables.split()]
    return " ".join(subprocess.run(["cmake", *options, "-P", script], capture_output=True, text=True).stderr.split())


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        (f"CMAKE_SYSTEM_NAME=Linux {PROCESSOR}=x86_64", "x86_64-unknown-linux-musl"),
        (f"{LINUX} {PROCESSOR}=aarch64", "aarch64-unknown-linux-gnu"),
        (f"{MACOS} {PROCESSOR}=arm64", "aarch64-apple-darwin"),
        (f"{MACOS} {PROCESSOR}=arm64 CMAKE_OSX_ARCHITECTURES=x86_64", "x86_64-apple-darwin"),
        (f"{WINDOWS} {PROCESSOR}=AMD64 MSVC=1 CMAKE_C_COMPILER_ARCHITECTURE_ID=x64", "x86_64-pc-windows-msvc"),
        (f"{WINDOWS} {PROCESSOR}=AMD64 MSVC=1 CMAKE_C_COMPILER_ARCHITECTURE_ID=ARM64", "aarch64-pc-windows-msvc"),
        (f"{WINDOWS} {PROCESSOR}=AMD64 MINGW=1 CMAKE_C_COMPILER_ID=GNU", "x86_64-pc-windows-gnu"),
        (f"{WINDOWS} {PROCESSOR}=ARM64 MINGW=1 CMAKE_C_COMPILER_ID=Clang", "aarch64-pc-windows-gnullvm"),
    ],
)
def test_a_supported_platform(variables, expected, tmp_path):
    assert get_target_triple(variables, tmp_path) == expected


@pytest.mark.parametrize(
    ("variables", "cause"),
    [
        (f"{LINUX} {PROCESSOR}=riscv64", '"riscv64"'),
        (f"{MACOS} CMAKE_OSX_ARCHITECTURES=x86_64;arm64", '"x86_64;arm64"'),
        (f"CMAKE_SYSTEM_NAME=FreeBSD {PROCESSOR}=amd64 CMAKE_CROSSCOMPILING=1", '"FreeBSD"'),
    ],
)
def test_an_unsupported_platform_is_named(variables, cause, tmp_path):
    message = get_target_triple(variables, tmp_path)
    assert message.startswith("CMake Error") and cause in message
