"""The CUDA paths of the PyTorch and JAX bindings on the emulator, which treats CPU arrays as managed memory."""

import contextlib
import copy
import ctypes
import functools
import itertools
import threading
from collections.abc import Callable, Iterator
from types import SimpleNamespace

import jax
import numpy as np
import pytest
import torch
from torch import nn

import device
import jax_meshes
from jax_support import assert_trees_close, make_tree, make_trees, run_steps, run_updates, stack_trees
from nystep import SkippedStepWarning
from nystep._errors import ArgumentError, call
from nystep._library import LIBRARY
from nystep.jax import _custom_call
from nystep.jax import optimizer as create_transformation
from nystep.jax._placement import Placement
from nystep.torch import Optimizer, _binding, _cuda
from support import are_identical
from test_cuda import count_driver_calls
from torch_support import get_params

SHAPES = [(40, 24), (24,), (24, 56)]


@pytest.fixture
def stream() -> Iterator[device.Stream]:
    host_is_managed = ctypes.c_int.in_dll(device._driver, "emulator_host_is_managed")
    host_is_managed.value = 1
    yield device.Stream()
    host_is_managed.value = 0


@pytest.fixture
def gpu(stream: device.Stream, monkeypatch: pytest.MonkeyPatch) -> SimpleNamespace:
    """Runs PyTorch's steps on the emulator, synchronizing once after each. `arguments` holds the last step's."""
    gpu = SimpleNamespace(stream=stream, capturing=False, arguments=None)

    class EmulatedDevice(_cuda.CudaDevice):
        def __init__(self, host: torch.device) -> None:
            super().__init__(host)
            self.name = "cuda:0"

        def is_capturing(self) -> bool:
            return gpu.capturing

        def get_stream(self) -> int:
            return stream.handle

        def reserve_driver_memory(self) -> None:
            pass

    def call_and_wait(function: Callable[..., int], *arguments: object) -> None:
        gpu.arguments = arguments[-1]
        if gpu.capturing:
            # The graph is replayed before PyTorch frees the workspace and the hyperparameter table.
            stream.capture(lambda: call(function, *arguments))()
        else:
            call(function, *arguments)
        stream.synchronize()

    monkeypatch.setattr(_binding, "select_cuda_device", EmulatedDevice)
    monkeypatch.setattr(_binding, "call", call_and_wait)
    return gpu


def create_optimizer(**options: object) -> Optimizer:
    params = [nn.Parameter(torch.ones(shape)) for shape in SHAPES]
    generator = torch.Generator().manual_seed(0)
    for param in params:
        param.grad = torch.randn(param.shape, generator=generator)
    return Optimizer(params, **{"lr": 0.01, "rank": 8, "refresh_every": 5, "refresh_first": 1} | options)


def take_steps(optimizer: Optimizer, count: int) -> None:
    for _ in range(count):
        optimizer.step()


@pytest.mark.parametrize("rule", ["clean", "soap"])
def test_an_ordinary_torch_step_takes_the_fast_path_even_while_a_state_dict_is_held(gpu, rule, monkeypatch):
    optimizer = create_optimizer(rule=rule, refresh_every=100)
    take_steps(optimizer, 2)
    _state_dict = optimizer.state_dict()
    with count_driver_calls() as unpredicted:
        optimizer.step()
    take_steps(optimizer, 2)
    monkeypatch.setattr(_binding.Binding, "_validate_if_changed", lambda *_: pytest.fail("the step left the fast path"))
    with count_driver_calls() as counts:
        optimizer.step()
    assert (counts["waits"], counts["copies"], counts["allocations"]) == (1, 0, 0)
    assert counts["launches"] < unpredicted["launches"] or counts["waits"] < unpredicted["waits"]
    assert gpu.arguments.workspace_bytes > 0


@pytest.mark.filterwarnings("error::nystep.SkippedStepWarning")
def test_a_skip_gives_one_warning_on_the_next_torch_step(gpu):
    optimizer = create_optimizer()
    take_steps(optimizer, 2)
    get_params(optimizer)[1].grad[0] = torch.nan
    optimizer.step()
    with pytest.warns(SkippedStepWarning, match='an earlier step was skipped: the gradient of parameter "param1"'):
        optimizer.step()
    take_steps(optimizer, 2)
    assert optimizer._binding.handle.poll_skip_count() == optimizer.report().steps_skipped == 4


def zero_in_place(_: Optimizer, held_state: list[dict]) -> None:
    for array in held_state[0].values():
        array.zero_()


def zero_through_data(optimizer: Optimizer, _: list[dict]) -> None:
    for array in optimizer.state[get_params(optimizer)[0]].values():
        array.data.zero_()


def rewind_counts(_: Optimizer, held_state: list[dict]) -> None:
    held_state[2]["counts"][0] -= 2


def replace_counts(_: Optimizer, held_state: list[dict]) -> None:
    held_state[2]["counts"] = held_state[2]["counts"] + 1


def move_counts(_: Optimizer, held_state: list[dict]) -> None:
    held_state[2]["counts"].data = held_state[2]["counts"] + 1


def replace_arrays(_: Optimizer, held_state: list[dict]) -> None:
    for name, array in held_state[0].items():
        if name != "counts":
            held_state[0][name] = array.clone()
            array.fill_(torch.nan)


def clear_state(_: Optimizer, held_state: list[dict]) -> None:
    held_state[0].clear()


def load_edited_copy(optimizer: Optimizer, _: list[dict]) -> None:
    saved = copy.deepcopy(optimizer.state_dict())
    saved["state"][0]["counts"] += 1
    optimizer.load_state_dict(saved)


@pytest.mark.parametrize("rule", ["clean", "soap"])
@pytest.mark.parametrize(
    "edit",
    [
        zero_in_place,
        zero_through_data,
        rewind_counts,
        replace_counts,
        move_counts,
        replace_arrays,
        clear_state,
        load_edited_copy,
    ],
)
def test_torch_steps_follow_any_edit_of_the_state(gpu, rule, edit):
    results = []
    for is_prediction_enabled in (True, False):
        optimizer = create_optimizer(rule=rule)
        optimizer.step()
        held_state = list(optimizer.state.values())
        for step in range(2, 14):
            if step == 7:
                assert gpu.arguments.state_unchanged == is_prediction_enabled
                edit(optimizer, held_state)
            if not is_prediction_enabled:
                assert optimizer.state
            optimizer.step()
        assert optimizer.report().steps_skipped == 0
        results.append(get_params(optimizer))
    assert are_identical(*results)


def test_torch_steps_in_the_backward_pass_are_predicted_and_follow_edits(gpu):
    results = []
    for in_backward in (True, False):
        optimizer = create_optimizer(rule="soap", step_in_backward=in_backward)
        for step in range(1, 13):
            optimizer.zero_grad()
            sum(param.sin().sum() for param in get_params(optimizer)).backward()
            optimizer.step()
            if step == 1:
                held_state = [optimizer.state[param] for param in get_params(optimizer)]
            elif step == 6:
                zero_in_place(optimizer, held_state)
        assert gpu.arguments.state_unchanged and optimizer.report().steps_skipped == 0
        results.append(get_params(optimizer))
    assert are_identical(*results)


@pytest.mark.filterwarnings("ignore::nystep.SkippedStepWarning")
def test_a_nan_written_to_held_torch_state_fails_a_later_step(gpu):
    optimizer = create_optimizer()
    optimizer.step()
    held_state = optimizer.state[get_params(optimizer)[2]]
    take_steps(optimizer, 3)
    before = [param.detach().clone() for param in get_params(optimizer)]
    held_state["core_variance"][1, 1] = torch.nan
    with pytest.raises(FloatingPointError, match='"core_variance" of parameter "param2"'):
        take_steps(optimizer, 2)
    assert are_identical(before, get_params(optimizer))


def test_an_edit_that_torch_cannot_detect_is_an_error(gpu):
    optimizer = create_optimizer(refresh_every=100)
    optimizer.step()
    counts = optimizer.state[get_params(optimizer)[0]]["counts"]
    take_steps(optimizer, 4)
    before = [param.detach().clone() for param in get_params(optimizer)]
    counts.data.zero_()
    optimizer.step()
    reason = '"counts" was modified'
    with pytest.warns(SkippedStepWarning, match=reason), pytest.raises(ArgumentError, match=reason):
        optimizer.step()
    assert are_identical(before, get_params(optimizer))
    optimizer.step()
    assert optimizer.skip_reason is None


def test_a_captured_torch_step_takes_each_groups_hyperparameters(gpu):
    results = []
    for is_captured in (True, False):
        optimizer = create_optimizer(lr=torch.tensor(0.01), capturable=True)
        extra = nn.Parameter(torch.ones(8, 8))
        extra.grad = torch.eye(8)
        optimizer.add_param_group({"params": [extra], "lr": 0.5, "weight_decay": 0.25})
        optimizer.step()
        gpu.capturing = is_captured
        optimizer.grad_scale, optimizer.found_inf = torch.tensor(4.0), torch.tensor(0.0)
        optimizer.step()
        gpu.capturing = False
        assert optimizer.report().steps_applied == 2
        results.append([*get_params(optimizer), extra])
    assert are_identical(*results)


def test_a_torch_step_that_cannot_be_replayed_is_not_captured(gpu):
    def expect_rejection(pattern: str) -> None:
        gpu.capturing = True
        with pytest.raises(RuntimeError, match=pattern):
            optimizer.step()
        gpu.capturing = False

    optimizer = create_optimizer()
    expect_rejection("take one step")
    late_param = get_params(optimizer)[1]
    gradient, late_param.grad = late_param.grad, None
    optimizer.step()
    expect_rejection("capturable=True")
    optimizer.capturable, late_param.grad = True, gradient
    expect_rejection("initializes the state of parameter 'param1'")
    assert not optimizer.state[late_param] and optimizer.report().steps_applied == 1


XlaFunction = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.POINTER(ctypes.c_uint64))


class EmulatedXla:
    """A handler for XLA's CPU client that calls `nys_xla_cuda` with the services of a GPU client.

    Structs are indexed in 8-byte words. `test_jax_xla.py` checks the offsets that the library declares for them.
    """

    TARGET = "nystep_emulated"

    def __init__(self) -> None:
        self.streams: Iterator[device.Stream] = itertools.repeat(device.Stream())
        """Each call takes the next one."""
        self._call = threading.local()
        self.allocations: dict[int, tuple[int, device.Mirror]] = {}
        self.freed: list[device.Mirror] = []
        self._handler = XlaFunction(("nys_xla_cuda", ctypes.CDLL(str(LIBRARY))))
        services = {10: self._get_stream, 15: self._allocate, 16: self._free, 23: self._get_ordinal}
        self._services = {index: XlaFunction(service) for index, service in services.items()}
        self._callback = XlaFunction(self._handle)
        capsule = jax.ffi.pycapsule(self._callback)
        jax.ffi.register_ffi_target(self.TARGET, {"instantiate": capsule, "execute": capsule})

    def _get_stream(self, args: ctypes.Array) -> None:
        args[3] = self._call.stream.handle

    def _get_ordinal(self, args: ctypes.Array) -> None:
        args[3] = 0

    def _allocate(self, args: ctypes.Array) -> None:
        """Allocates NaN-filled memory with only the 16-byte alignment that XLA guarantees."""
        nan_buffer = device.Mirror(torch.full((args[3] + 16,), 0xFF, dtype=torch.uint8), self._call.stream)
        args[5] = nan_buffer.address + 16
        self.allocations[args[5]] = args[3], nan_buffer

    def _free(self, args: ctypes.Array) -> None:
        size, nan_buffer = self.allocations[args[4]]
        if size == args[3]:
            del self.allocations[args[4]]
            self.freed.append(nan_buffer)

    def _handle(self, frame: ctypes.Array) -> int | None:
        self._call.stream = next(self.streams)
        original = frame[2]
        word_count = ctypes.c_uint64.from_address(original).value // 8
        api = (ctypes.c_uint64 * word_count).from_buffer_copy(ctypes.string_at(original, 8 * word_count))
        for index, service in self._services.items():
            api[index] = ctypes.cast(service, ctypes.c_void_p).value
        frame[2] = ctypes.addressof(api)
        error = self._handler(frame)
        frame[2] = original
        self._call.stream.synchronize()
        return error


@functools.cache
def register_emulated_xla() -> EmulatedXla:
    return EmulatedXla()


@contextlib.contextmanager
def emulate_xla() -> Iterator[EmulatedXla]:
    jax.clear_caches()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_custom_call, "TARGET", EmulatedXla.TARGET)
        patch.setattr(Placement, "get_platform", lambda _: "cuda")
        yield register_emulated_xla()
    jax.clear_caches()


def test_jax_takes_each_steps_workspace_from_xla(stream):
    tx, (params, *gradients) = create_transformation(0.01, rank=8, tf32=False), make_trees(4)
    expected, _ = run_steps(tx, params, gradients)
    with emulate_xla() as xla:
        xla.freed.clear()
        params, _ = jax.block_until_ready(run_steps(tx, params, gradients))
    assert len(xla.freed) == 3 and not xla.allocations
    assert_trees_close(params, expected, 1e-4)


def test_the_members_of_a_vmap_count_their_own_skips(stream):
    tx, params = create_transformation(0.01, rule="adamw"), make_tree(0, shapes={"bias": (4,)})
    nonfinite = {"bias": params["bias"] * np.nan}
    with emulate_xla():
        step = jax.jit(jax.vmap(tx.step, in_axes=(0, 0, None)))
        _, states = step(stack_trees([nonfinite] * 120), stack_trees([tx.init(params)] * 120), params)
        assert states.streak.tolist() == [1] * 120
        # A member with finite gradients does not mask the skips of one that has diverged.
        states = stack_trees(
            [tx.init(params)._replace(streak=np.int32(consecutive_skip_count)) for consecutive_skip_count in (0, 98)]
        )
        gradients = stack_trees([params, nonfinite])
        for expected in (99, 100):
            _, states = step(gradients, states, params)
            assert states.streak.tolist() == [0, expected]
        with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="100 of the last 200 steps"):
            jax.block_until_ready(step(gradients, states, params))


def test_the_device_records_jaxs_report_and_reads_a_scheduled_clip_norm(stream):
    tx = create_transformation(0.01, rule="clean", rank=8, eps=0.1, tf32=False, clip_norm=lambda count: 2.0 + count)
    params, *gradients = make_trees(3, shapes={"bias": (24,), "hidden": (40, 24)})
    nonfinite = gradients[0] | {"hidden": gradients[0]["hidden"] * np.nan}
    expected, expected_state = run_steps(tx, params, gradients)
    with emulate_xla():
        actual, state = jax.block_until_ready(run_steps(tx, params, gradients))
        _, skipped_state = jax.block_until_ready(run_steps(tx, actual, [nonfinite], state))
    assert_trees_close(actual, expected, 1e-5)
    assert_trees_close(tx.report(state, params), tx.report(expected_state, params), 1e-4)
    assert tx.report(skipped_state, params).skipped_leaf == "hidden"


@pytest.mark.parametrize(("sizes", "run", "stream_count"), [((2, 2), run_steps, 1), ((2, 1), run_updates, 3)])
def test_a_sharded_jax_step_pauses_on_the_device(stream, monkeypatch, sizes, run, stream_count):
    """A handle serves one stream, so with several streams the calls of one step run on different handles."""
    model = {name: jax_meshes.MIXED[name] for name in ("both", "rows", "replicated", "bias")}
    tx = jax_meshes.create_transformation(tf32=False, shard_batches=2, refresh_every=3)
    initial, *gradients = jax_meshes.make_model_trees(model, 5)
    gradients[1]["rows"] = gradients[1]["rows"].at[-1, -1].set(np.nan)
    expected, expected_state = run(tx, initial, gradients)
    params, *gradients = (
        jax_meshes.shard_tree(tree, jax_meshes.create_mesh(sizes), model) for tree in (initial, *gradients)
    )
    with emulate_xla() as xla:
        monkeypatch.setattr(xla, "streams", itertools.cycle([device.Stream() for _ in range(stream_count)]))
        with count_driver_calls() as counts:
            actual, state = jax.block_until_ready(run(tx, params, gradients))
    assert counts["launches"] > 100 and state.skipped == 1
    jax_meshes.assert_changes_close(actual, expected, initial)
    assert_trees_close(tx.report(state, params), tx.report(expected_state, initial), 1e-3)


def test_a_sparse_torch_gradient_steps_as_sparse_adam(gpu):
    def train(optimizer_type):
        torch.manual_seed(0)
        table = nn.Embedding(100, 8, sparse=True)
        optimizer = optimizer_type(table.parameters(), 0.01, (0.9, 0.99), 1e-20)
        for token_count in (5, 40, 5, 6):
            optimizer.zero_grad()
            table(torch.randint(100, (token_count,))).sin().sum().backward()
            optimizer.step()
        return table.weight

    torch.testing.assert_close(train(Optimizer), train(torch.optim.SparseAdam), rtol=0, atol=1e-6)
