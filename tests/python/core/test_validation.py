"""Invalid input returns a status and a message that names the cause, and changes nothing."""

import pytest
import torch

import capi
from capi import Optimizer, call, create_struct, ffi, lib, make_pointer_array
from support import are_identical, assert_rejected

NULL = ffi.NULL
ARGUMENT, OPTION, OVERLAP, UNSUPPORTED = (
    lib.NYS_INVALID_ARGUMENT,
    lib.NYS_INVALID_OPTION,
    lib.NYS_OVERLAP,
    lib.NYS_UNSUPPORTED,
)


@pytest.fixture
def guarded_optimizer():
    """An optimizer that has taken one step, and that the test must not modify."""
    optimizer = Optimizer(rank=4, clip_norm=1, weight_decay=0.1)
    optimizer.add(torch.randn(12, 10), "matrix")
    optimizer.add(torch.randn(120), "bias")
    optimizer.grads = [torch.randn(12, 10), torch.randn(120)]
    optimizer.step(optimizer.grads, 0.1)
    weights, checkpoint = [weights.clone() for weights in optimizer.weights], optimizer.dumps()
    yield optimizer
    assert are_identical(weights, optimizer.weights) and checkpoint == optimizer.dumps()
    optimizer.step(optimizer.grads, 0.1)


@pytest.mark.parametrize(
    ("text", "fragments"),
    [
        ("wieght_decay=0.1", ['"wieght_decay"', 'did you mean "weight_decay"']),
        ("lr=0.1", ["argument of each step"]),
        ("beta1=1", ["beta1", "[0, 1)"]),
        ("eps=0", ["eps", "[1e-30, 1e12]"]),
        ("weight_decay=nan", ["weight_decay", '"nan"']),
        ("weight_decay=-0.1", ["weight_decay", "[0, "]),
        ("rank=0", ["rank", "[1, 4096]"]),
        ("rank=2.5", ["an integer"]),
        ("rank=99999999999999999999999", ["[1, 4096]"]),
        ("rule=adam", ["one of clean, clean-core, adamw", '"adam"']),
        ("rho=0", ["rho", "clean"]),
        ("rank = 4", ["name=value"]),
        ("nesterov=", ["on or off"]),
        ("rank=4 " * 1000, ["limit is 4096"]),
    ],
)
def test_invalid_options_are_rejected(guarded_optimizer, text, fragments):
    handle = ffi.new("nys_optimizer **", ffi.cast("nys_optimizer *", 8))
    for function, *arguments in [
        (lib.nys_create, text.encode(), handle),
        (lib.nys_add_group, guarded_optimizer.handle, text.encode(), NULL),
        (lib.nys_set, guarded_optimizer.handle, 0, f"mu=0.1 {text}".encode()),
    ]:
        with assert_rejected(OPTION, *fragments):
            call(function, *arguments)
    assert handle[0] == NULL


def test_unsupported_combinations_are_rejected(guarded_optimizer):
    with assert_rejected(OPTION, "clip_norm", "whole optimizer"):
        guarded_optimizer.add_group(clip_norm=2)
    with assert_rejected(UNSUPPORTED, "clip_norm"):
        guarded_optimizer.step(guarded_optimizer.grads[:1], 0.1, ids=[0])
    with assert_rejected(UNSUPPORTED, "stream"):
        guarded_optimizer.step(guarded_optimizer.grads, 0.1, stream=ffi.cast("void *", 1))
    with assert_rejected(UNSUPPORTED, "state=host"):
        Optimizer(state="host").dumps()


@pytest.mark.parametrize(
    ("fields", "status", "fragments"),
    [
        ({"shape": [2**40, 2**40]}, ARGUMENT, ["overflows"]),
        ({"shape": [2**62, 0]}, ARGUMENT, ["overflows"]),
        ({"shape": [4, -1]}, ARGUMENT, ["negative"]),
        ({"shape": NULL}, ARGUMENT, ["shape", "null"]),
        ({"ndim": 9}, ARGUMENT, ["ndim", "8"]),
        ({"strides": [-(2**63), 1]}, ARGUMENT, ["strides", "overflow"]),
        ({"grad_strides": [1, 2**62]}, ARGUMENT, ["grad_strides", "overflow"]),
        ({"strides": [3, 1]}, OVERLAP, ["overlap themselves"]),
        ({"strides": [0, 1]}, OVERLAP, ["overlap themselves"]),
        ({"batch_dims": 3}, ARGUMENT, ["batch_dims"]),
        ({"row_dims": 3}, ARGUMENT, ["row_dims"]),
        ({"group": 7}, ARGUMENT, ["no group 7"]),
        ({"dtype": 0x014005}, UNSUPPORTED, ["complex", "not supported"]),
        ({"grad_dtype": 99}, UNSUPPORTED, ["grad_dtype"]),
        ({"grad_dtype": lib.NYS_F64}, UNSUPPORTED, ["f64 weights"]),
        ({"copy_dtype": lib.NYS_F32}, ARGUMENT, ["narrower"]),
        ({"global_rows": 5, "row_offset": 2}, ARGUMENT, ["global_rows"]),
    ],
)
def test_invalid_parameters_are_rejected(guarded_optimizer, fields, status, fragments):
    fields = {"name": ffi.new("char[]", b"new"), "ndim": 2, "shape": [4, 5]} | fields
    buffers = {key: ffi.new("int64_t[]", value) if isinstance(value, list) else value for key, value in fields.items()}
    with assert_rejected(status, '"new"', *fragments):
        call(lib.nys_add_param, guarded_optimizer.handle, create_struct("nys_param", **buffers), NULL)


def test_a_name_is_registered_once(guarded_optimizer):
    with assert_rejected(ARGUMENT, '"bias"', "already"):
        guarded_optimizer.add(torch.zeros(3), "bias")


def test_null_pointers_are_rejected(guarded_optimizer):
    handle, weights, grads, args = (
        guarded_optimizer.handle,
        make_pointer_array(guarded_optimizer.weights),
        make_pointer_array(guarded_optimizer.grads),
        create_struct("nys_step_args"),
    )
    for name, function, *arguments in [
        ("optimizer", lib.nys_create, b"", NULL),
        ("optimizer", lib.nys_step, NULL, weights, grads, 2, args),
        ("optimizer", lib.nys_outcome, NULL),
        ("weights", lib.nys_step, handle, NULL, grads, 2, args),
        ("grads", lib.nys_step, handle, weights, NULL, 2, args),
        ("args", lib.nys_step, handle, weights, grads, 2, NULL),
        (
            'weights of parameter "bias"',
            lib.nys_step,
            handle,
            make_pointer_array([guarded_optimizer.weights[0], None]),
            grads,
            2,
            args,
        ),
        ("param", lib.nys_add_param, handle, NULL, NULL),
        ("params", lib.nys_report, handle, NULL, NULL, 1),
        ("info", lib.nys_state_array, handle, 0, 0, NULL),
        ("buffer", lib.nys_describe, handle, NULL, 10_000, NULL),
        ("path", lib.nys_save, handle, NULL),
        ("path", lib.nys_load, handle, NULL),
        ("buffer", lib.nys_load_buffer, handle, NULL, 100),
    ]:
        with assert_rejected(ARGUMENT, name, "null pointer"):
            call(function, *arguments)
        assert function(*arguments, NULL) == ARGUMENT
    assert lib.nys_destroy(NULL) == lib.NYS_OK


@pytest.mark.parametrize("count", [-1, 0, 1, 3, 2**62])
def test_an_incorrect_count_is_rejected(guarded_optimizer, count):
    with assert_rejected(ARGUMENT, "count", str(count)):
        call(
            lib.nys_step,
            guarded_optimizer.handle,
            make_pointer_array(guarded_optimizer.weights),
            make_pointer_array(guarded_optimizer.grads),
            count,
            create_struct("nys_step_args"),
        )


@pytest.mark.parametrize(
    ("fields", "fragment"),
    [
        ({"lr": -1}, "lr"),
        ({"lr": float("nan")}, "lr"),
        ({"grad_multiplier": float("inf")}, "grad_multiplier"),
        ({"refresh": 3}, "refresh"),
        ({"size": 0}, "NYS_STEP_ARGS_INIT"),
        ({"state_count": 2}, "state_count"),
        ({"numbers_count": 1}, "numbers"),
        ({"numbers_count": 2}, "2 groups"),
    ],
)
def test_invalid_step_arguments_are_rejected(guarded_optimizer, fields, fragment):
    with assert_rejected(ARGUMENT, fragment):
        guarded_optimizer.step(guarded_optimizer.grads, **{"lr": 0.1} | fields)


def test_overlapping_buffers_are_both_named(guarded_optimizer):
    matrix, bias = guarded_optimizer.weights
    with assert_rejected(OVERLAP, 'weights of parameter "matrix"', 'weights of parameter "bias"'):
        guarded_optimizer.step(guarded_optimizer.grads, 0.1, weights=[matrix, matrix])
    with assert_rejected(OVERLAP, 'weights of parameter "bias"', 'gradient of parameter "matrix"'):
        guarded_optimizer.step([bias, guarded_optimizer.grads[1]], 0.1)
    with assert_rejected(OVERLAP, 'weights of parameter "bias"', 'gradient of parameter "bias"'):
        guarded_optimizer.step([guarded_optimizer.grads[0], bias[119:]], 0.1)
    with assert_rejected(OVERLAP, 'change of parameter "bias"', 'gradient of parameter "bias"'):
        guarded_optimizer.step(guarded_optimizer.grads, 0.1, changes=[None, guarded_optimizer.grads[1]])


def test_invalid_auxiliary_buffers_are_rejected(guarded_optimizer):
    with assert_rejected(ARGUMENT, "aligned", '"bias"'):
        guarded_optimizer.step([guarded_optimizer.grads[0], torch.zeros(999, dtype=torch.float16)[1:]], 0.1)
    with assert_rejected(ARGUMENT, "copy_dtype", '"bias"'):
        guarded_optimizer.step(guarded_optimizer.grads, 0.1, copies=[None, torch.zeros(120)])
    with assert_rejected(ARGUMENT, "weight_decay", '"bias"'):
        guarded_optimizer.step(
            guarded_optimizer.grads, 0.1, changes=[None, torch.zeros(120)], weights=[guarded_optimizer.weights[0], None]
        )
    with assert_rejected(ARGUMENT, "capacity"):
        call(lib.nys_save_buffer, guarded_optimizer.handle, ffi.new("char[8]"), 8, NULL)


def test_invalid_ids_and_caller_owned_state_are_rejected():
    optimizer, grad = Optimizer([torch.ones(4), torch.ones(4)], state="host"), torch.ones(4)
    mean, variance, counts = optimizer.get_state().values()
    with assert_rejected(ARGUMENT, "listed twice"):
        optimizer.step([grad, grad], 0.1, ids=[1, 1], state=[mean, variance, counts] * 2)
    with assert_rejected(ARGUMENT, "no parameter 2"):
        optimizer.step([grad], 0.1, ids=[2], weights=optimizer.weights[:1])
    with assert_rejected(ARGUMENT, "state_count is 0", "3 state arrays"):
        optimizer.step([grad], 0.1, ids=[0])
    with assert_rejected(ARGUMENT, '"variance"', "null"):
        optimizer.step([grad], 0.1, ids=[0], state=[mean, None, counts])
    with assert_rejected(OVERLAP, '"momentum"', '"variance"'):
        optimizer.step([grad], 0.1, ids=[0], state=[mean, mean, counts])
    assert all(weights.eq(1).all() for weights in optimizer.weights) and not counts.any()


def test_structs_of_older_and_newer_callers():
    weights, grads = torch.ones(3), [torch.ones(3)]
    optimizer, size = Optimizer([weights], rule="sgd"), ffi.sizeof("nys_step_args")
    optimizer.step(grads, 0.5, size=16, grad_multiplier=float("nan"))
    assert weights.eq(0.5).all()
    newer = ffi.new("uint64_t[]", [size + 8] + [0] * (size // 8))
    arguments = (
        optimizer.handle,
        make_pointer_array([weights]),
        make_pointer_array(grads),
        1,
        ffi.cast("nys_step_args *", newer),
    )
    call(lib.nys_step, *arguments)
    newer[size // 8] = 1
    with assert_rejected(UNSUPPORTED, "newer library"):
        call(lib.nys_step, *arguments)
    older = create_struct("nys_summary", size=16, steps_skipped=77)
    call(lib.nys_report, optimizer.handle, older, NULL, 0)
    assert (older.size, older.steps_applied, older.steps_skipped) == (16, 2, 77)


def test_a_reentrant_call_returns_busy():
    optimizer, statuses = Optimizer([torch.ones(3)]), []

    @ffi.callback("nys_all_reduce")
    def reenter(*_):
        statuses.extend([lib.nys_outcome(optimizer.handle, NULL), lib.nys_destroy(optimizer.handle)])
        return 0

    optimizer.step([torch.ones(3)], 0.1, all_reduce=reenter)
    assert statuses == [lib.NYS_BUSY] * 2


def test_names_are_escaped_and_truncated_messages_are_valid_utf8():
    optimizer = Optimizer()
    optimizer.add(torch.ones(2), "a\nb\x1b[2J")
    assert "a\\nb\\u{1b}[2J" in optimizer.describe()
    with pytest.raises(capi.Error, match="ééé"):
        optimizer.set(**{"é" * 1500: 1})
