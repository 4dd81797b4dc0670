"""`nys_get_option` and `nys_param.is_exclusive`."""

import pytest
import torch

from capi import Error, Optimizer, call, create_struct, ffi, lib


def get_option(optimizer, name=None, group=0, index=0):
    option = create_struct("nys_option")
    call(lib.nys_get_option, optimizer.handle, group, ffi.NULL if name is None else name.encode(), index, option)
    return option


@pytest.mark.parametrize(
    ("name", "kind", "number", "integer", "text"),
    [
        ("eps", lib.NYS_OPTION_FLOAT, 1e-8, 0, b"1e-8"),
        ("momentum", lib.NYS_OPTION_FLOAT, 0.95, 0, b"0.95"),
        ("seed", lib.NYS_OPTION_INTEGER, 0, 2**64 - 1, b"18446744073709551615"),
        ("nesterov", lib.NYS_OPTION_BOOL, 0, 1, b"on"),
        ("rank", lib.NYS_OPTION_STRING, 0, 0, b"auto"),
        ("device", lib.NYS_OPTION_STRING, 0, 0, b"cpu"),
    ],
)
def test_option_is_read_by_name_with_its_type(name, kind, number, integer, text):
    optimizer = Optimizer()
    group = optimizer.add_group(rule="muon")
    optimizer.set(seed=2**64 - 1)
    option = get_option(optimizer, name, group)
    assert (option.kind, option.number, option.integer, ffi.string(option.text)) == (kind, number, integer, text)


@pytest.mark.parametrize("group", [0, 1])
def test_enumeration_matches_the_option_text(group):
    optimizer = Optimizer(rank=4)
    optimizer.add_group(rule="sgd")
    count = get_option(optimizer, group=group).count
    options = [get_option(optimizer, group=group, index=index) for index in range(count)]
    text = " ".join(f"{ffi.string(option.name).decode()}={ffi.string(option.text).decode()}" for option in options)
    buffer = ffi.new("char[]", 4096)
    call(lib.nys_options, optimizer.handle, group, buffer, len(buffer), ffi.NULL)
    assert text == ffi.string(buffer).decode()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [({"name": "rnak"}, 'did you mean "rank"'), ({"index": 999}, "index is 999"), ({"group": 1}, "no group 1")],
)
def test_invalid_query_is_rejected(arguments, message):
    with pytest.raises(Error, match=message):
        get_option(Optimizer(), **arguments)


def test_exclusive_parameter_needs_an_all_reduce_and_cannot_be_a_shard():
    optimizer = Optimizer()
    with pytest.raises(Error, match="is_exclusive is 2"):
        optimizer.add(torch.zeros(4, 4), is_exclusive=2)
    with pytest.raises(Error, match="shard"):
        optimizer.add(torch.zeros(4, 4), is_exclusive=1, global_rows=8)
    optimizer.add(torch.zeros(4, 4), is_exclusive=1)
    with pytest.raises(Error, match="exclusive to this rank"):
        optimizer.step([torch.ones(4, 4)], 0.1)
