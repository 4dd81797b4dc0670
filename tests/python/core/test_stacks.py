"""Which parameters `infer_stacks` reads as a stack of matrices. Saved states depend on this table."""

from typing import Any

import pytest
import torch

import capi


def count_matrices(name: str, shape: tuple[int, ...], options: dict[str, Any], **fields: int) -> int:
    optimizer = capi.Optimizer(**options)
    optimizer.add(torch.empty(shape, device="meta"), name, **fields)
    return int(optimizer.get_reports()[0].matrices)


@pytest.mark.parametrize(
    ("name", "shape", "expected"),
    [
        pytest.param("", (8, 28672, 4096), 8, id="Mixtral"),
        pytest.param("", (128, 2048, 768), 128, id="Qwen3"),
        pytest.param("", (512, 2048, 512), 512, id="Qwen3-Next"),
        pytest.param("", (8, 64, 64), 8, id="shortest sides"),
        pytest.param("mlp.experts.down_proj", (8, 6, 4), 8, id="named experts"),
        pytest.param("experts (4×6×8 Float32)", (8, 6, 4), 8, id="Julia"),
        pytest.param("", (8, 64, 63), 1, id="short side"),
        pytest.param("", (64, 64, 64), 1, id="cube"),
        pytest.param("", (384, 80, 3), 1, id="Whisper convolution"),
        pytest.param("", (768, 48, 128), 1, id="wav2vec2 convolution"),
        pytest.param("", (512, 1, 31), 1, id="depthwise convolution"),
        pytest.param("", (768, 64, 128), 1, id="more outputs than inputs"),
        pytest.param("conv1.weight", (8, 64, 64), 1, id="named convolution"),
        pytest.param("experts.0.weight", (8, 6, 3), 1, id="convolution in an expert"),
        pytest.param("", (8, 64, 64, 64), 1, id="four axes"),
    ],
)
def test_the_name_and_the_shape_identify_a_stack(name: str, shape: tuple[int, ...], expected: int) -> None:
    assert count_matrices(name, shape, {}) == expected


@pytest.mark.parametrize(
    ("options", "fields"),
    [({"infer_stacks": "off"}, {}), ({"rule": "stiefel"}, {}), ({}, {"row_dims": 1}), ({}, {"global_rows": 16})],
)
def test_no_stack_is_inferred(options: dict[str, Any], fields: dict[str, int]) -> None:
    assert count_matrices("experts", (8, 64, 64), options, **fields) == 1


def test_an_inferred_stack_steps_as_an_explicit_one() -> None:
    weights = [torch.zeros(3, 8, 6) for _ in range(2)]
    inferred = capi.Optimizer(rule="muon")
    inferred.add(weights[0], "experts")
    explicit = capi.Optimizer(rule="muon")
    explicit.add(weights[1], "experts", batch_dims=1)
    for _ in range(3):
        gradient = torch.randn(3, 8, 6)
        inferred.step([gradient], 0.1)
        explicit.step([gradient], 0.1)
    assert weights[0].any() and torch.equal(*weights)
    with pytest.raises(capi.Error, match="layout cannot change"):
        inferred.set(infer_stacks="off")
