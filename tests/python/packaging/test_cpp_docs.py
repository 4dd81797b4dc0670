"""The code on the C and C++ pages is a program that runs, or part of one that other tests run."""

import re

import pytest

from native import ROOT, compile_program, run_command

MIN_BLOCK_COUNTS = {"cpp.md": 3, "replace-adamw.md": 3, "distributed.md": 3, "cuda.md": 2}
TESTED_SOURCES = ["examples/c/flat.c", "examples/cpp/*", "examples/libtorch/*", "examples/mpi/*"]
TESTED_SOURCES += ["tests/python/packaging/test_cpp.py"]
TESTED_SOURCES += ["examples/cuda/*"]  # compiled here, and run by scripts/gpu-check


def remove_whitespace(text):
    return "".join(text.split())


@pytest.mark.parametrize("page", MIN_BLOCK_COUNTS)
def test_documented_code_is_tested(page, tmp_path):
    blocks = re.findall(
        r"^```(?:c|cpp|cmake)\n(.*?)^```", (ROOT / "docs" / page).read_text("utf-8"), re.MULTILINE | re.DOTALL
    )
    sources = [remove_whitespace(path.read_text("utf-8")) for pattern in TESTED_SOURCES for path in ROOT.glob(pattern)]
    assert len(blocks) >= MIN_BLOCK_COUNTS[page]
    for block in blocks:
        if "int main" in block:
            (tmp_path / "page.cpp").write_text(block, "utf-8")
            run_command(compile_program("c++", tmp_path / "page.cpp", tmp_path / "page"))
        else:
            assert any(remove_whitespace(block) in source for source in sources), block
