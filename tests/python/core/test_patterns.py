"""Options by name pattern, through the C API."""

import fnmatch

import pytest
import torch

from capi import Error, Optimizer, call, create_struct, ffi, lib

NAMES = ["embed.weight", "layers.0.weight", "layers.0.bias", "layers.1/weight", "layers.12.bias", "Bias", "é.bias"]


def add_pattern(optimizer, pattern, options):
    call(lib.nys_add_pattern, optimizer.handle, pattern.encode(), options.encode())


def list_groups(optimizer):
    reports = ffi.new("nys_param_report[]", len(optimizer.weights))
    reports[0].size = ffi.sizeof("nys_param_report")
    call(lib.nys_report, optimizer.handle, ffi.NULL, reports, len(reports))
    return [report.group for report in reports]


def get_number(optimizer, group, name):
    option = create_struct("nys_option")
    call(lib.nys_get_option, optimizer.handle, group, name.encode(), 0, option)
    return float(ffi.string(option.text))


def create_optimizer(**options):
    optimizer = Optimizer(weight_decay=0.1, **options)
    add_pattern(optimizer, "*.bias", "weight_decay=0 lr_scale=3")
    add_pattern(optimizer, "layers.0.*", "lr_scale=0.5 rank=4")
    return optimizer


@pytest.mark.parametrize("pattern", ["*", "*.bias", "*ias", "layers.?.*", "layers.[!0]*", "layers**weight", "?.bias"])
def test_pattern_selects_the_names_that_fnmatch_does(pattern):
    optimizer = Optimizer()
    add_pattern(optimizer, pattern, "lr_scale=2")
    for name in NAMES:
        optimizer.add(torch.zeros(3), name)
    assert list_groups(optimizer) == [int(fnmatch.fnmatchcase(name, pattern)) for name in NAMES]


def test_overlapping_patterns_step_as_explicit_groups_do():
    actual, expected = create_optimizer(), Optimizer(weight_decay=0.1)
    groups = {
        "embed.weight": {},
        "layers.0.weight": {"lr_scale": 0.5, "rank": 4},
        "layers.0.bias": {"lr_scale": 0.5, "rank": 4, "weight_decay": 0},
        "layers.12.bias": {"lr_scale": 3, "weight_decay": 0},
    }
    for name, options in groups.items():
        weights = torch.randn(40, 24)
        actual.add(weights.clone(), name)
        expected.add(weights, name, group=expected.add_group(**options))
    for _ in range(3):
        grads = [torch.randn(40, 24) for _ in groups]
        actual.step(grads, 0.1)
        expected.step(grads, 0.1)
    assert all(map(torch.equal, actual.weights, expected.weights))


def test_set_reaches_matched_parameters_except_for_the_options_of_their_patterns():
    optimizer = create_optimizer()
    optimizer.add(torch.zeros(3), "a.bias")
    optimizer.add(torch.zeros(3), "b.bias", group=optimizer.add_group(beta1=0.5))
    optimizer.set(beta1=0.8, weight_decay=0.2, clip_norm=1)
    groups = list_groups(optimizer)
    assert [get_number(optimizer, group, "beta1") for group in groups] == [0.8, 0.5]
    assert [get_number(optimizer, group, "weight_decay") for group in [0, *groups]] == [0.2, 0, 0]


def test_set_that_a_matched_parameter_rejects_changes_no_group():
    optimizer = create_optimizer(rank=8)
    optimizer.add(torch.zeros(40, 24), "a.bias")
    with pytest.raises(Error, match="layout cannot change"):
        optimizer.set(rank=2, beta1=0.5)
    assert [get_number(optimizer, group, "beta1") for group in (0, 1)] == [0.9, 0.9]


def test_rejected_parameter_adds_no_group_and_is_no_match():
    optimizer = Optimizer()
    optimizer.add(torch.zeros(3), "a.bias")
    add_pattern(optimizer, "*.bias", "weight_decay=0")
    with pytest.raises(Error, match="already registered"):
        optimizer.add(torch.zeros(3), "a.bias")
    assert optimizer.get_summary().group_count == 1
    with pytest.raises(Error, match=r'pattern "\*.bias" matches no parameter'):
        optimizer.step([torch.ones(3)], 0.1)
    assert not optimizer.weights[0].any()


@pytest.mark.parametrize(
    ("pattern", "options", "message"),
    [
        ("layers.[0", "rank=4", "is invalid"),
        ("*", "rnak=4", 'did you mean "rank"'),
        ("*", "clip_norm=1", "belongs to the whole optimizer"),
        ("x" * 1025, "", "the limit is 1024"),
    ],
)
def test_invalid_pattern_is_rejected_and_not_stored(pattern, options, message):
    optimizer = Optimizer([torch.zeros(3)])
    with pytest.raises(Error, match=message):
        add_pattern(optimizer, pattern, options)
    optimizer.step([torch.ones(3)], 0.1)
    assert optimizer.weights[0].all()
