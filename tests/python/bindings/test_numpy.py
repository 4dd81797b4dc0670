"""The NumPy binding."""

import contextlib
import copy
import pickle
import subprocess
import sys
import threading
from collections.abc import Iterator

import ml_dtypes
import numpy as np
import pytest
import scipy.sparse
import torch

import capi
import nystep
from support import each_dtype, each_rule, releases_gil

SHAPES = {"w": (40, 24), "kernel": (12, 4, 3, 3), "b": (40,), "scalar": (), "empty": (0, 5)}


def to_array(tensor):
    if tensor.dtype == torch.bfloat16:
        return tensor.view(torch.int16).numpy().copy().view(ml_dtypes.bfloat16)
    return tensor.numpy().copy()


def make_tensors(dtype=torch.float32):
    return {name: torch.randn(shape).to(dtype) for name, shape in SHAPES.items()}


def make_arrays(tensors=None):
    return {name: to_array(tensor) for name, tensor in (tensors or make_tensors()).items()}


def have_equal_bytes(actual, expected):
    return all(actual[name].tobytes() == expected[name].tobytes() for name in actual)


@each_rule
@each_dtype
def test_steps_are_bit_identical_to_the_c_api(rule, dtype):
    options = {"rule": rule, "rank": 8, "refresh_every": 2, "refresh_first": 2, "weight_decay": 0.1, "clip_norm": 1}
    tensors, c_optimizer = make_tensors(dtype), capi.Optimizer(**options)
    params = make_arrays(tensors)
    for name, tensor in tensors.items():
        c_optimizer.add(tensor, name)
    optimizer = nystep.Optimizer(params, **options)
    for _ in range(5):
        grads = make_tensors(dtype)
        c_optimizer.step(list(grads.values()), 0.01, grad_multiplier=0.125)
        assert optimizer.step(make_arrays(grads), lr=0.01, grad_multiplier=0.125) is True
    assert have_equal_bytes(params, make_arrays(tensors))
    assert (
        optimizer.state_bytes == c_optimizer.get_summary().state_bytes
        and optimizer.describe() == c_optimizer.describe()
    )


LAYOUTS = {
    "rows": lambda array: array.copy(),
    "columns": np.asfortranarray,
    "sliced": lambda array: np.repeat(array, 2, axis=-1)[..., ::2],
    "reversed": lambda array: array[::-1].copy()[::-1],
    "permuted": lambda array: array.transpose(0, 2, 3, 1).copy().transpose(0, 3, 1, 2),
}


@pytest.mark.parametrize("weight_layout", LAYOUTS)
@pytest.mark.parametrize("gradient_layout", LAYOUTS)
def test_any_layout_is_updated_in_place(weight_layout, gradient_layout):
    start, *grads = np.random.default_rng(0).normal(size=(4, 24, 5, 3, 2))
    contiguous, strided = start.copy(), LAYOUTS[weight_layout](start)
    first, second = nystep.Optimizer([contiguous], rank=4), nystep.Optimizer([strided], rank=4)
    for grad in grads:
        first.step([grad], 0.1)
        second.step([LAYOUTS[gradient_layout](grad)], 0.1)
    assert not np.allclose(contiguous, start)
    np.testing.assert_allclose(strided, contiguous, atol=1e-9)


def test_groups_axes_and_missing_gradients():
    params = {"decayed": np.ones((4, 4)), "idle": np.ones(3)}
    optimizer, stack = nystep.Optimizer(params, weight_decay=0.5, betas=(0.8, 0.9)), np.ones((3, 4, 5), np.float32)
    group = optimizer.add_group(weight_decay=0, rule="muon")
    optimizer.add("stack", stack, group=group, batch_dims=1, grad_dtype=np.float16)
    optimizer.set(weight_decay=0.25)
    optimizer.step({"decayed": np.zeros((4, 4)), "stack": np.zeros((3, 4, 5), np.float16)}, lr=1)
    assert (params["decayed"] == 0.75).all() and (params["idle"] == 1).all() and (stack == 1).all()
    report = optimizer.report().params["stack"]
    assert (report.rule, report.matrices, report.rows, report.columns) == ("muon", 3, 4, 5)
    assert optimizer.options(group).items() >= {"beta1": 0.8, "beta2": 0.9, "nesterov": True}.items()


def test_a_nan_skips_the_step_or_raises():
    params, grads = make_arrays(), make_arrays()
    before, optimizer = copy.deepcopy(params), nystep.Optimizer(params)
    grads["b"][3] = np.nan
    assert optimizer.step(grads, 0.1) is False and '"b"' in optimizer.skip_reason
    optimizer.set(nonfinite="error")
    with pytest.raises(FloatingPointError, match='"b"'):
        optimizer.step(grads, 0.1)
    assert have_equal_bytes(params, before)


@pytest.mark.parametrize("method", ["file", "pickle", "deepcopy"])
def test_a_restored_optimizer_continues_bit_identically(method, tmp_path):
    def create_optimizer(params):
        optimizer = nystep.Optimizer({"w": params["w"]}, rank=8, refresh_every=2, refresh_first=2)
        optimizer.add("kernel", params["kernel"], group=optimizer.add_group(rule="soap"), row_dims=2)
        return optimizer

    def take_step(optimizer, grads):
        optimizer.step([grads["w"], grads["kernel"]], 0.1)

    original = create_optimizer(make_arrays())
    original.set(1, weight_decay=0.3)
    for _ in range(3):
        take_step(original, make_arrays())
    if method == "file":
        restored = create_optimizer(copy.deepcopy(original.params))
        original.save(tmp_path / "optimizer.safetensors")
        restored.load(str(tmp_path / "optimizer.safetensors"))
    else:
        restored = pickle.loads(pickle.dumps(original)) if method == "pickle" else copy.deepcopy(original)
    for grads in [make_arrays() for _ in range(3)]:
        take_step(original, grads)
        assert not have_equal_bytes(original.params, restored.params)
        take_step(restored, grads)
        assert have_equal_bytes(original.params, restored.params)


def make_read_only(array):
    array.flags.writeable = False
    return array


@pytest.mark.parametrize(
    ("weights", "error_type", "pattern"),
    [
        (np.zeros(3, np.int64), TypeError, "int64"),
        (np.zeros(3, np.complex64), TypeError, "complex64.*not supported"),
        (np.zeros(3, ">f4"), TypeError, ">f4"),
        (np.zeros(3, object), TypeError, "object"),
        ([1.0], TypeError, "list"),
        (torch.zeros(3), TypeError, "Tensor"),
        (make_read_only(np.zeros(3)), ValueError, "read-only"),
        (np.zeros(13, np.uint8)[1:].view(np.float32), ValueError, "aligned"),
        (np.lib.stride_tricks.as_strided(np.zeros(3), (3, 3), (0, 8)), ValueError, "overlap"),
        (np.zeros((1,) * 9), ValueError, "limit is 8"),
    ],
)
def test_an_error_names_the_invalid_weights(weights, error_type, pattern):
    with pytest.raises(error_type, match=f"offending.*{pattern}"):
        nystep.Optimizer({"valid": np.zeros(2), "offending": weights})


@pytest.mark.parametrize(
    ("grad", "error_type", "pattern"),
    [
        (np.ones((2, 3), np.float32), TypeError, "float32, not float64"),
        (np.ones((3, 2)), ValueError, r"\(3, 2\), not \(2, 3\)"),
        (scipy.sparse.csr_array(np.ones((2, 3))), TypeError, "sparse"),
        (torch.ones(2, 3), TypeError, "Tensor"),
    ],
)
def test_an_invalid_gradient_is_reported_and_changes_nothing(grad, error_type, pattern):
    params = {"valid": np.zeros(2), "offending": np.zeros((2, 3))}
    with pytest.raises(error_type, match=f"offending.*{pattern}"):
        nystep.Optimizer(params).step({"valid": np.ones(2), "offending": grad}, 0.1)
    assert not params["valid"].any()


def test_other_invalid_arguments_are_rejected(tmp_path):
    weights = np.zeros(3)
    optimizer = nystep.Optimizer({"w": weights})
    for error_type, pattern, action in [
        (ValueError, "'v'", lambda: optimizer.step({"v": np.ones(3)}, 0.1)),
        (ValueError, "2 gradients", lambda: optimizer.step([None, None], 0.1)),
        (ValueError, "lr", lambda: optimizer.step([np.ones(3)], -1)),
        (ValueError, "grad_multiplier", lambda: optimizer.step([np.ones(3)], 1, grad_multiplier=0)),
        (ValueError, "overlap", lambda: optimizer.step([weights], 0.1)),
        (ValueError, 'did you mean "rank"', lambda: nystep.Optimizer(rnak=3)),
        (ValueError, "one number or word", lambda: nystep.Optimizer(rule="sgd rank=3")),
        (ValueError, "pair", lambda: nystep.Optimizer(betas=0.9)),
        (ValueError, "device", lambda: nystep.Optimizer(device="cuda")),
        (TypeError, "one array", lambda: nystep.Optimizer(np.zeros((2, 2)))),
        (OSError, "absent", lambda: optimizer.load(tmp_path / "absent")),
        (ValueError, "NUL", lambda: optimizer.save(tmp_path / "cut\0short")),
        (ValueError, "'w' is read-only", lambda: optimizer.step([np.ones_like(make_read_only(weights))], 0.1)),
    ]:
        with pytest.raises(error_type, match=pattern):
            action()
    assert not weights.any() and not list(tmp_path.iterdir())


def test_an_error_keeps_its_status_through_a_pickle():
    with pytest.raises(nystep.Error) as caught:
        nystep.Optimizer(rank=0)
    unpickled = pickle.loads(pickle.dumps(caught.value))
    assert (type(unpickled), unpickled.status, str(unpickled)) == (
        nystep.ArgumentError,
        capi.lib.NYS_INVALID_OPTION,
        str(caught.value),
    )


def test_the_gil_is_released_during_a_step():
    weights, grad = np.random.default_rng(0).normal(size=(2, 512, 512))
    optimizer = nystep.Optimizer([weights], rule="muon", threads=1)
    assert releases_gil(lambda: optimizer.step([grad], 0.1), optimizer._handle.get_report)


def test_no_other_thread_can_acquire_the_handle_between_a_step_and_its_outcome(monkeypatch: pytest.MonkeyPatch) -> None:
    """A concurrent call would make `nys_outcome` fail with `NYS_BUSY`, after the weights have changed."""
    optimizer = nystep.Optimizer([np.zeros(3)])
    lock, read_outcome, calls = optimizer._lock, optimizer._handle.get_skip_reason, []
    reader = threading.Thread(target=lambda: optimizer.describe())
    reader_has_arrived = threading.Event()

    @contextlib.contextmanager
    def announce_and_lock() -> Iterator[None]:
        reader_has_arrived.set()
        with lock:
            yield

    def describe_handle() -> None:
        calls.append("describe")
        reader_has_arrived.set()

    def start_reader_and_read_outcome() -> str | None:
        optimizer._lock = announce_and_lock()
        reader.start()
        reader_has_arrived.wait()
        calls.append("outcome")
        return read_outcome()

    monkeypatch.setattr(optimizer._handle, "describe", describe_handle)
    monkeypatch.setattr(optimizer._handle, "get_skip_reason", start_reader_and_read_outcome)
    assert optimizer.step([np.ones(3)], 0.1)
    reader.join()
    assert calls == ["outcome", "describe"]


def test_importing_the_package_imports_no_framework():
    code = "import sys, nystep; assert not {'torch', 'jax', 'scipy'} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", code], check=True)
