"""The limit that NYSTEP_MAX_SIMD puts on the instruction set."""

import pytest
import torch

from capi import Optimizer, lib
from support import are_identical, assert_rejected, compute_max_error, compute_updates, make_decaying_gradients


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_each_instruction_set_gives_the_same_updates_up_to_rounding(monkeypatch, dtype):
    gradients = make_decaying_gradients((150, 101), 4, dtype)
    expected = compute_updates(gradients, torch.zeros(150, 101), rank=13)
    for name in ("avx2", "scalar"):
        monkeypatch.setenv("NYSTEP_MAX_SIMD", name)
        actual = compute_updates(gradients, torch.zeros(150, 101), rank=13)
        assert compute_max_error(actual, expected) < 1e-4
    assert not are_identical(actual, expected)


def test_an_unknown_instruction_set_is_rejected(monkeypatch):
    monkeypatch.setenv("NYSTEP_MAX_SIMD", "avx3")
    with assert_rejected(lib.NYS_INVALID_ARGUMENT, "NYSTEP_MAX_SIMD", "avx3"):
        Optimizer()
