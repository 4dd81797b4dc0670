"""Saving, loading and resuming."""

import json
import os
import struct
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors
import torch

from capi import ROOT, Optimizer, lib
from support import (
    RULES,
    are_identical,
    assert_rejected,
    compute_relative_error,
    each_dtype,
    each_rule,
    snapshot_optimizer,
)

SHAPES = {"matrix": (20, 12), "bias": (12,), "kernel": (6, 3, 2, 2)}
FIXTURES = ROOT / "tests/fixtures"


def create_optimizer(dtype=torch.float32, names=SHAPES, **options):
    optimizer = Optimizer(**{"rank": 4, "refresh_every": 3, "weight_decay": 0.1, "clip_norm": 5} | options)
    for name in names:
        optimizer.add(torch.ones(SHAPES[name], dtype=dtype), name)
    return optimizer


def run_steps(optimizer, steps, names=SHAPES):
    for step in steps:
        generator = torch.Generator().manual_seed(step)
        grads = {name: torch.randn(shape, generator=generator) for name, shape in SHAPES.items()}
        optimizer.step(
            [
                torch.empty_like(weights).copy_(grads[name])
                for name, weights in zip(names, optimizer.weights, strict=True)
            ],
            0.01,
        )
    return optimizer


def copy_weights(optimizer, source_weights):
    for target, source in zip(optimizer.weights, source_weights, strict=True):
        target.copy_(source)


@each_rule
@each_dtype
def test_resuming_from_any_step_is_bit_identical(rule, dtype):
    uninterrupted = run_steps(create_optimizer(dtype, rule=rule, seed=5), range(8))
    for stop_step in range(8):
        first, second = (
            run_steps(create_optimizer(dtype, rule=rule, seed=5), range(stop_step)),
            create_optimizer(dtype, rule=rule, threads=1),
        )
        second.loads(first.dumps())
        copy_weights(second, first.weights)
        assert are_identical(
            snapshot_optimizer(run_steps(second, range(stop_step, 8))), snapshot_optimizer(uninterrupted)
        )
        assert second.dumps() == uninterrupted.dumps()


def test_a_load_between_steps_reallocates_the_state_for_the_saved_rank():
    source = run_steps(create_optimizer(rank=32), range(3))
    resumed = run_steps(create_optimizer(rank="auto", load_options="all"), range(2))
    assert resumed.get_summary().state_bytes < source.get_summary().state_bytes
    resumed.loads(source.dumps())
    copy_weights(resumed, source.weights)
    assert are_identical(
        snapshot_optimizer(run_steps(resumed, range(3, 6))), snapshot_optimizer(run_steps(source, range(3, 6)))
    )


def resume_all_rules(directory):
    for rule in RULES:
        optimizer = create_optimizer(torch.bfloat16, rule=rule)
        optimizer.load(Path(directory, rule))
        copy_weights(optimizer, torch.load(Path(directory, f"{rule}.pt"), weights_only=True))
        torch.save(snapshot_optimizer(run_steps(optimizer, range(4, 9))), Path(directory, f"{rule}.pt"))


def test_resuming_in_a_new_process(tmp_path):
    for rule in RULES:
        optimizer = run_steps(create_optimizer(torch.bfloat16, rule=rule), range(4))
        optimizer.save(tmp_path / rule)
        torch.save(optimizer.weights, tmp_path / f"{rule}.pt")
    subprocess.run(
        [sys.executable, "-c", f"import test_checkpoints as t; t.resume_all_rules({str(tmp_path)!r})"],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        check=True,
    )
    for rule in RULES:
        assert are_identical(
            torch.load(tmp_path / f"{rule}.pt"),
            snapshot_optimizer(run_steps(create_optimizer(torch.bfloat16, rule=rule), range(9))),
        )


@each_rule
def test_parameters_match_by_name_in_any_order_and_layout(rule):
    saved, names = run_steps(create_optimizer(rule=rule), range(4)), ["bias", "matrix", "kernel"]
    other = create_optimizer(rule=rule, names=names[:2])
    other.add(torch.ones(SHAPES["kernel"]).to(memory_format=torch.channels_last), "kernel")
    other.loads(saved.dumps())
    assert are_identical(other.get_state(2).values(), saved.get_state(2).values()) and are_identical(
        other.get_state(0).values(), saved.get_state(1).values()
    )
    round_tripped = create_optimizer(rule=rule)
    round_tripped.loads(other.dumps())
    assert round_tripped.dumps() == saved.dumps()


def test_options_changed_during_the_run_are_restored():
    saved = run_steps(create_optimizer(rule="muon"), range(2))
    saved.set(beta1=0.5, ns_steps=2, clip_norm=0.5)
    resumed = create_optimizer(rule="muon", clip_norm=0.5)
    resumed.loads(saved.dumps())
    copy_weights(resumed, saved.weights)
    assert resumed.options() == saved.options()
    assert are_identical(
        snapshot_optimizer(run_steps(resumed, range(2, 5))), snapshot_optimizer(run_steps(saved, range(2, 5)))
    )


def test_a_checkpoint_is_a_safetensors_file_with_f32_state_for_bf16_weights(tmp_path):
    optimizer = run_steps(create_optimizer(torch.bfloat16), range(3))
    optimizer.save(tmp_path / "state")
    assert (tmp_path / "state").read_bytes() == optimizer.dumps() and os.listdir(tmp_path) == ["state"]
    with safetensors.safe_open(tmp_path / "state", "pt") as file:
        assert file.metadata()["nystep_format"] == "1"
        assert file.get_tensor("matrix/left_basis").dtype == torch.float32
        assert all(
            torch.equal(file.get_tensor(f"matrix/{name}"), array) for name, array in optimizer.get_state().items()
        )


def test_loading_a_hundred_times_does_not_leak_memory():
    def get_resident_bytes():
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")

    optimizer = Optimizer([torch.zeros(10**6, dtype=torch.bfloat16)])
    checkpoint, before = optimizer.dumps(), get_resident_bytes()
    for _ in range(100):
        optimizer.loads(checkpoint)
    assert get_resident_bytes() - before < 5 * len(checkpoint)


@pytest.fixture
def guarded_optimizer():
    """An optimizer that the test must not modify."""
    optimizer = run_steps(create_optimizer(mu=0.5), range(2))
    before = optimizer.dumps()
    yield optimizer
    assert optimizer.dumps() == before


def test_every_truncation_and_every_changed_byte_is_rejected(guarded_optimizer):
    valid = run_steps(create_optimizer(), range(5)).dumps()
    for length in range(len(valid)):
        with assert_rejected(lib.NYS_BAD_CHECKPOINT, "truncated"):
            guarded_optimizer.loads(valid[:length])
    for offset in range(len(valid)):
        with assert_rejected(lib.NYS_BAD_CHECKPOINT):
            guarded_optimizer.loads(valid[:offset] + bytes([valid[offset] ^ 1]) + valid[offset + 1 :])
    with assert_rejected(lib.NYS_BAD_CHECKPOINT, "checksum"):
        guarded_optimizer.loads(valid[:-1] + bytes([valid[-1] ^ 0x80]))
    with assert_rejected(lib.NYS_BAD_CHECKPOINT, "follow its last tensor"):
        guarded_optimizer.loads(valid + b"\n")


def test_oversized_lengths_foreign_files_and_newer_formats_are_rejected(guarded_optimizer, tmp_path):
    def encode_header(header):
        return struct.pack("<Q", len(text := json.dumps(header).encode())) + text

    with assert_rejected(lib.NYS_BAD_CHECKPOINT, f"header of {2**60} bytes"):
        guarded_optimizer.loads(struct.pack("<Q", 2**60) + b"{}")
    with assert_rejected(lib.NYS_BAD_CHECKPOINT, f"claims {2**52} bytes"):
        guarded_optimizer.loads(encode_header({"x": {"dtype": "F32", "shape": [2**50], "data_offsets": [0, 2**52]}}))
    with assert_rejected(lib.NYS_BAD_CHECKPOINT, "not a nystep checkpoint"):
        guarded_optimizer.loads(encode_header({}))
    with assert_rejected(lib.NYS_BAD_CHECKPOINT, 'version is "3"'):
        guarded_optimizer.loads(encode_header({"__metadata__": {"nystep_format": "3"}}))
    with (tmp_path / "sparse").open("wb") as file:
        file.truncate(2**36)
    with assert_rejected(lib.NYS_BAD_CHECKPOINT, "not a safetensors file"):
        guarded_optimizer.load(tmp_path / "sparse")
    for path, message_fragment in [(tmp_path / "missing", "No such file"), (tmp_path, "not a regular file")]:
        with assert_rejected(lib.NYS_IO, str(path), message_fragment):
            guarded_optimizer.load(path)


def test_errors_name_the_mismatches(guarded_optimizer):
    reshaped, extra, regrouped = (
        create_optimizer(names=["bias", "kernel"]),
        create_optimizer(),
        create_optimizer(names=["matrix", "kernel"]),
    )
    reshaped.add(torch.ones(12, 20), "matrix")
    extra.add(torch.ones(2), "extra")
    regrouped.add(torch.ones(12), "bias", group=regrouped.add_group(weight_decay=0))
    for other, *fragments in [
        (create_optimizer(rank=5), '"matrix/left_basis"', "[20, 5]", "rank"),
        (create_optimizer(rule="muon"), '"matrix"', "muon", "clean"),
        (create_optimizer(torch.float64), "F64", "F32"),
        (create_optimizer(names=["matrix", "kernel"]), 'does not hold parameter "bias"'),
        (extra, '"extra"', "not registered"),
        (reshaped, '"matrix"', "[12, 20]", "[20, 12]"),
        (regrouped, '"bias"', "different options"),
    ]:
        with assert_rejected(lib.NYS_MISMATCH, *fragments):
            guarded_optimizer.loads(other.dumps())


def test_saving_writes_through_a_link_and_keeps_permissions(guarded_optimizer, tmp_path):
    (tmp_path / "real").write_text("old")
    (tmp_path / "real").chmod(0o640)
    (tmp_path / "latest").symlink_to("real")
    guarded_optimizer.save(tmp_path / "latest")
    assert (tmp_path / "real").read_bytes() == guarded_optimizer.dumps() and (
        tmp_path / "real"
    ).stat().st_mode & 0o777 == 0o640
    for path, message_fragment in [(tmp_path / "no/folder", "No such file"), (tmp_path, "not a regular file")]:
        with assert_rejected(lib.NYS_IO, message_fragment):
            guarded_optimizer.save(path)


def create_fixture_optimizer():
    """Every rule in f32 and in f64, with a vector, a stack and a tall matrix. Its gradients need no random numbers."""
    optimizer = Optimizer(rank=2, refresh_every=4, weight_decay=0.1, clip_norm=3, seed=7)
    for rule in ["clean", "clean-core", "adamw", "sgd", "muon", "soap"]:
        group = optimizer.add_group(rule=rule)
        optimizer.add(torch.zeros(2, 5, 5), f"{rule}.f32", group=group, batch_dims=1)
        optimizer.add(torch.zeros(5, 5, dtype=torch.float64), f"{rule}.f64", group=group)
    optimizer.add(torch.zeros(5), "bias")
    optimizer.add(torch.zeros(7, 4), "tall")
    return optimizer


def run_fixture_steps(optimizer, steps):
    for step in steps:
        ramps = [
            torch.arange(weights.numel(), dtype=torch.float64).view(weights.shape) for weights in optimizer.weights
        ]
        optimizer.step(
            [
                (ramp**2 * 0.37 + ramp * step).sin().to(weights.dtype)
                for ramp, weights in zip(ramps, optimizer.weights, strict=True)
            ],
            0.1,
        )
    return optimizer


@pytest.mark.parametrize("version", [1])
def test_a_checkpoint_of_each_format_version_loads_and_continues(version):
    """The fixture was saved after steps 0 to 5. The JSON file holds the delta of steps 6 to 11."""
    optimizer = create_fixture_optimizer()
    optimizer.load(FIXTURES / f"format-{version}.safetensors")
    assert optimizer.get_summary().steps_applied == 6
    expected = json.loads((FIXTURES / f"format-{version}.json").read_text())
    for weights, recorded in zip(run_fixture_steps(optimizer, range(6, 12)).weights, expected, strict=True):
        # Each first element has a zero gradient, and the JSON has the update that release 0.1.0 gave it.
        assert compute_relative_error(weights.flatten()[1:], recorded[1:]) < 1e-3
