"""The host side of the CUDA backend: workspaces, predicted counts, captures and driver resources."""

import contextlib
import ctypes
import gc
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import device
from capi import Optimizer, call, ffi, lib
from device import HostOptimizer, Mirror, Stream
from support import are_identical, assert_rejected, compute_relative_error, each_rule
from test_cuda import SHAPES, ResidentOptimizer, count_driver_calls, emulator_only

CUBLAS_SHAPES = [*SHAPES, (140, 150)]
"""The last matrix needs cuBLAS under `muon` and `soap`."""


def query_workspace_size(optimizer: HostOptimizer) -> int:
    size = ffi.new("uint64_t *")
    call(lib.nys_workspace_size, optimizer.handle, size)
    return size[0]


def allocate_nan_buffer(size: int, stream: Stream) -> Mirror:
    """Returns `size` bytes of device memory in which every float is a NaN."""
    return Mirror(torch.full((size,), 0xFF, dtype=torch.uint8), stream)


def describe_workspace(address: int, size: int) -> dict[str, object]:
    return {"workspace": ffi.cast("void *", address), "workspace_bytes": size}


def read_all_arrays(run: ResidentOptimizer) -> list[torch.Tensor]:
    """Returns the weights and the state, whether the handle or the caller owns it."""
    arrays = run.read_result()
    for mirror in run.fields.get("state", []):
        mirror.download()
    run.stream.synchronize()
    return arrays + [mirror.tensor.clone() for mirror in run.fields.get("state", [])]


def count_launches(run: ResidentOptimizer, **fields: object) -> int:
    with count_driver_calls() as counts:
        run.step(**fields)
    assert (counts["waits"], counts["allocations"]) == (0, 0)
    return counts["launches"]


@each_rule
def test_a_workspace_may_move_and_be_uninitialized_on_every_step(rule):
    handle_owned, caller_owned = (ResidentOptimizer(CUBLAS_SHAPES, rule=rule) for _ in range(2))
    size = query_workspace_size(caller_owned.optimizer)
    nan_buffer = allocate_nan_buffer(size + 256 * 5, caller_owned.stream)
    for step in range(5):
        handle_owned.step()
        nan_buffer.upload()
        caller_owned.step(**describe_workspace(nan_buffer.address + 256 * step, size))
    assert (
        are_identical(handle_owned.read_result(), caller_owned.read_result())
        and caller_owned.optimizer.get_summary().steps_applied == 5
    )
    assert query_workspace_size(caller_owned.optimizer) == size


@emulator_only
def test_only_a_step_without_a_workspace_allocates_one():
    run = ResidentOptimizer(CUBLAS_SHAPES, rule="soap")
    size = query_workspace_size(run.optimizer)
    nan_buffer = allocate_nan_buffer(size, run.stream)
    before = device.sum_allocated_bytes()
    run.step(**describe_workspace(nan_buffer.address, size))
    assert device.sum_allocated_bytes() - before < run.optimizer.get_summary().state_bytes + (1 << 20) < size
    with assert_rejected(lib.NYS_UNSUPPORTED, "without a workspace"):
        run.stream.capture(lambda: run.step(refresh=lib.NYS_REFRESH_NEVER))
    before = device.sum_allocated_bytes()
    run.step()
    assert device.sum_allocated_bytes() - before == size
    run.optimizer.get_outcome()


def test_an_invalid_workspace_is_rejected_and_changes_nothing():
    run = ResidentOptimizer()
    run.step()
    before, size = run.read_result(), query_workspace_size(run.optimizer)
    nan_buffer, host = allocate_nan_buffer(size + 256, run.stream), torch.zeros(size + 256, dtype=torch.uint8)
    valid, invalid = describe_workspace(nan_buffer.address, size), lib.NYS_INVALID_ARGUMENT
    workspace_view = Mirror(nan_buffer.tensor[256:].view(torch.float32), run.stream, sharing=nan_buffer)
    hyperparameter_fields = {"numbers": ffi.cast("void *", workspace_view.data_ptr()), "numbers_count": 1}
    for fields, status, fragments in [
        (describe_workspace(nan_buffer.address, size - 1), invalid, f"expected at least {size}"),
        (describe_workspace(nan_buffer.address + 128, size), invalid, "multiple of 256"),
        (describe_workspace(0, size), invalid, "null pointer"),
        (describe_workspace(host.data_ptr() + -host.data_ptr() % 256, size), invalid, "GPU's memory"),
        (valid | {"grads": [None, workspace_view, None]}, lib.NYS_OVERLAP, 'gradient of parameter "param1"'),
        (valid | {"weights": [workspace_view, *run.weights[1:]]}, lib.NYS_OVERLAP, 'weights of parameter "param0"'),
        (valid | hyperparameter_fields | {"numbers_device": lib.NYS_DEVICE_CUDA}, lib.NYS_OVERLAP, "numbers"),
    ]:
        with assert_rejected(status, "workspace", fragments):
            run.step(**fields)
    assert are_identical(before, run.read_result()) and run.optimizer.get_summary().steps_applied == 1


@emulator_only
def test_a_workspace_on_another_gpu_or_past_its_allocation_is_rejected():
    run = ResidentOptimizer(CUBLAS_SHAPES, rule="muon")
    size = query_workspace_size(run.optimizer)
    for stream, offset, fragments in [(Stream(1), 0, "on GPU 1"), (run.stream, 256, f"byte {size - 1}")]:
        nan_buffer = allocate_nan_buffer(size, stream)
        stream.synchronize()
        with assert_rejected(lib.NYS_INVALID_ARGUMENT, "workspace", fragments):
            run.step(**describe_workspace(nan_buffer.address + offset, size))


def test_the_cpu_needs_no_workspace():
    assert query_workspace_size(HostOptimizer([torch.ones(40, 24)])) == 0


def test_accelerate_recognizes_a_device_out_of_memory_error():
    memory = pytest.importorskip("accelerate.utils.memory")
    optimizer = Optimizer(rule="soap", max_side=65536)
    for _ in range(64):
        optimizer.add(torch.zeros(60_000, 2))
    with pytest.raises(MemoryError) as caught:
        optimizer.step([torch.zeros(60_000, 2)] * 64, 0.1)
    assert memory.should_reduce_batch_size(caught.value)


@emulator_only
@pytest.mark.parametrize("rule", ["clean", "soap"])
@pytest.mark.parametrize("state", ["handle", "host"])
def test_an_ordinary_step_launches_no_conditional_pass_and_never_waits(rule, state):
    run = ResidentOptimizer(rule=rule, state=state, refresh_every=100)
    for _ in range(3):
        run.step(state_unchanged=1)
        run.stream.synchronize()
    ordinary_launch_count = count_launches(run, state_unchanged=1)
    assert ordinary_launch_count == count_launches(run, state_unchanged=1, refresh=lib.NYS_REFRESH_NEVER)
    if state == "host":
        # Without `state_unchanged`, any step may be the first.
        with count_driver_calls() as counts:
            run.step(refresh=lib.NYS_REFRESH_NEVER)
        assert counts["launches"] > ordinary_launch_count or counts["waits"] > 0
    run.optimizer.get_outcome()


@each_rule
@pytest.mark.parametrize("steps_ahead", [1, 3])
def test_predictions_are_bit_identical_to_launching_every_pass(rule, steps_ahead):
    """Covers skipped steps, including the first step and a refresh, and steps that omit a parameter."""
    results = []
    for state_unchanged in (0, 1):
        run = ResidentOptimizer(rule=rule, state="host")
        nonfinite = Mirror(torch.full(SHAPES[1], torch.nan), run.stream)
        for step in range(1, 19):
            grads = [None if step in (2, 10) else run.grads[0], *run.grads[1:]]
            grads[1] = nonfinite if step in (1, 8, 14) else grads[1]
            run.step(grads=grads, state_unchanged=state_unchanged)
            if step % steps_ahead == 0:
                run.stream.synchronize()
        results.append(read_all_arrays(run))
        assert run.optimizer.get_summary().steps_skipped == 3
    assert are_identical(*results)


@pytest.mark.parametrize("rule", ["clean", "soap"])
def test_an_incorrect_state_unchanged_flag_skips_the_step_and_fails_the_next(rule):
    run, fresh = (ResidentOptimizer(rule=rule, state="host", refresh_every=100) for _ in range(2))
    for _ in range(4):
        run.step(lr=0.0, state_unchanged=1)
        run.stream.synchronize()

    def reset_state():
        # The host's tensors still hold the initial zeros.
        for mirror in run.fields["state"]:
            mirror.upload()

    reset_state()
    run.step(state_unchanged=1)
    status, message = run.optimizer.get_outcome()
    assert status == lib.NYS_SKIPPED and "state_unchanged" in message
    with assert_rejected(lib.NYS_INVALID_ARGUMENT, "earlier step was skipped", "state_unchanged"):
        run.step(state_unchanged=1)
    with assert_rejected(lib.NYS_INVALID_ARGUMENT, "state_unchanged is 2"):
        run.step(state_unchanged=2)
    reset_state()
    run.step(state_unchanged=1)
    fresh.step()
    assert are_identical(read_all_arrays(run), read_all_arrays(fresh))


@emulator_only
@pytest.mark.parametrize("is_captured", [False, True])
def test_steps_enqueued_after_a_failed_scan_are_skipped_too(is_captured):
    run = ResidentOptimizer(rule="adamw", state="host")
    run.step()
    replay = run.stream.capture(lambda: run.step(state_unchanged=1)) if is_captured else None
    weights = run.read_result()[: len(SHAPES)]
    variance = run.fields["state"][1]
    variance.tensor[3, 4] = torch.nan
    variance.upload()
    # The emulator defers all work until a synchronization.
    for state_unchanged in (0, 1, 1):
        replay() if replay else run.step(state_unchanged=state_unchanged)
    assert are_identical(weights, run.read_result()[: len(SHAPES)]) and run.optimizer.get_summary().steps_skipped == 3
    with assert_rejected(lib.NYS_NONFINITE, "earlier step was skipped", '"variance" of parameter "param0"'):
        run.step(state_unchanged=1)
    variance.tensor.zero_()
    variance.upload()
    run.step(state_unchanged=1)
    assert run.optimizer.get_outcome() == (lib.NYS_OK, "")


def test_an_eigenproblem_that_is_not_finite_fails_a_later_step():
    run = ResidentOptimizer([(24, 20)], rank=4, state="host")
    run.step()
    eigenvalues = run.fields["state"][list(run.optimizer.get_state()).index("left_eigenvalues")]
    eigenvalues.tensor[1] = torch.inf
    eigenvalues.upload()
    # At unchanged addresses, state_unchanged=1 disables the state scan, so the infinity reaches the eigensolver.
    with assert_rejected(lib.NYS_DEVICE_ERROR, "eigenproblem", "NaN"):
        for _ in range(2):
            run.step(refresh=lib.NYS_REFRESH_NOW, state_unchanged=1)
            run.stream.synchronize()


def test_a_graph_takes_the_first_step_of_a_state_that_was_reset():
    run, fresh = (ResidentOptimizer(state="host") for _ in range(2))
    for _ in range(3):
        run.step(lr=0.0, state_unchanged=1)
        run.stream.synchronize()
    replay = run.stream.capture(lambda: run.step(state_unchanged=1))
    for mirror in run.fields["state"]:
        mirror.upload()
    for _ in range(5):
        replay()
        fresh.step()
    assert are_identical(read_all_arrays(run), read_all_arrays(fresh))


@emulator_only
def test_a_rejected_capture_does_not_affect_later_steps():
    run = ResidentOptimizer(rule="soap", refresh_every=100)
    for _ in range(3):
        run.step()
    launches = count_launches(run)
    with assert_rejected(lib.NYS_UNSUPPORTED, "cuSOLVER"):
        run.stream.capture(run.step)
    assert count_launches(run) == launches
    run.optimizer.get_outcome()


@contextlib.contextmanager
def inject_solver_failure(info: int):
    variable = ctypes.c_int.in_dll(device._driver, "emulator_solver_info")
    variable.value = info
    try:
        yield
    finally:
        variable.value = 0


@emulator_only
def test_a_failed_factorization_is_reported():
    """cuSOLVER is used only for eigenproblems above order 512."""
    with inject_solver_failure(3), assert_rejected(lib.NYS_DEVICE_ERROR, "syevd returned info 3"):
        ResidentOptimizer([(520, 4)], rule="soap").step()
    run = ResidentOptimizer(CUBLAS_SHAPES, rule="soap")
    run.step()
    with inject_solver_failure(-4), assert_rejected(lib.NYS_DEVICE_ERROR, "geqrf returned info -4"):
        run.step(refresh=lib.NYS_REFRESH_NOW)


def test_destroying_a_handle_leaves_an_unrelated_capture_valid():
    runs, other = [ResidentOptimizer(CUBLAS_SHAPES, rule="soap")], Stream()
    target = Mirror(torch.zeros(4, dtype=torch.uint8), other)
    other.synchronize()
    runs[0].step()
    handle = runs[0].optimizer.handle

    def record() -> None:
        other("cuMemsetD8Async", target.address, 7, 4)
        ffi.release(handle)

    gc.collect()
    other.capture(record)()
    target.download()
    other.synchronize()
    assert target.tensor.tolist() == [7] * 4


def create_green_context(ordinal: int) -> int:
    """Returns a green context with 16 multiprocessors."""
    description = 0
    if not device.IS_EMULATED:
        # Each buffer is larger than a CUdevResource.
        device_resource, partition = ((ctypes.c_uint64 * 128)() for _ in range(2))
        device.call_driver("cuDeviceGetDevResource", ordinal, device_resource, 1)
        device.call_driver(
            "cuDevSmResourceSplitByCount", partition, ctypes.byref(ctypes.c_uint(1)), device_resource, 0, 0, 16
        )
        description = device.create_handle("cuDevResourceGenerateDesc", partition, 1)
    with device.use_device(ordinal):
        return device.create_handle("cuGreenCtxCreate", description, ordinal, 1)


@pytest.mark.parametrize("is_default", [False, True])
def test_a_step_runs_on_a_green_contexts_stream(is_default):
    primary, green = (ResidentOptimizer(CUBLAS_SHAPES, rule="muon") for _ in range(2))
    green_context = create_green_context(0)
    stream = 0 if is_default else device.create_handle("cuGreenCtxStreamCreate", green_context, 1, 0)
    weights = green.weights[0]
    device.call_driver("cuCtxPushCurrent_v2", device.create_handle("cuCtxFromGreenCtx", green_context))
    try:
        for _ in range(2):
            green.step(stream=ffi.cast("void *", stream))
        device.call_driver(
            "cuMemcpyDtoHAsync_v2", weights.tensor.data_ptr(), weights.address, weights.tensor.nbytes, stream
        )
        device.call_driver("cuStreamSynchronize", stream)
    finally:
        device.create_handle("cuCtxPopCurrent_v2")
    primary.step()
    primary.step()
    assert compute_relative_error(1 - weights.tensor, 1 - primary.read_result()[0]) < 1e-2


@emulator_only
def test_a_green_stream_of_another_gpu_is_rejected():
    stream = device.create_handle("cuGreenCtxStreamCreate", create_green_context(1), 1, 0)
    with assert_rejected(lib.NYS_INVALID_ARGUMENT, "stream", "GPU 0"):
        ResidentOptimizer().step(stream=ffi.cast("void *", stream))


def build_mock_library(path: Path, soname: str, function: str, status: int) -> Path:
    """A library whose `function` returns `status`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    source = f"int {function}(void) {{ return {status}; }}"
    command = ["cc", "-shared", "-fPIC", "-xc", "-", f"-Wl,-soname,{soname}", "-o", path]
    subprocess.run(command, input=source, text=True, check=True)
    return path


def read_loading_error(preloaded: list[Path], **environment: object) -> str:
    """The error of a new process that loads `preloaded`, and then prepares a step that needs cuBLAS."""
    script = """if True:
        import ctypes, sys
        from nystep._handle import Handle
        libraries = list(map(ctypes.CDLL, sys.argv[1:]))
        handle = Handle({"device": "cuda", "rule": "muon"})
        handle.add_param("w", (512, 512), "float32")
        handle.query_workspace_bytes()
    """
    variables = os.environ | {name: str(value) for name, value in environment.items()}
    command = [sys.executable, "-c", script, *preloaded]
    return subprocess.run(command, env=variables, capture_output=True, text=True, timeout=60).stderr


@emulator_only
@pytest.mark.parametrize("is_loaded", [False, True])
def test_a_toolkits_stub_does_not_shadow_the_driver(is_loaded, tmp_path):
    stub = build_mock_library(tmp_path / "stubs/libcuda.so", "libcuda.so.1", "cuInit", 34)
    real = build_mock_library(tmp_path / "driver/libcuda.so.1", "libcuda.so.1", "cuInit", 100)
    path = stub.parent if is_loaded else f"{stub.parent}:{real.parent}"
    message = read_loading_error([real] if is_loaded else [], LD_LIBRARY_PATH=path, NYSTEP_CUDA_LIBRARY_PATH="")
    assert "CUDA error 100" in message


@emulator_only
def test_a_loaded_cublas_takes_precedence_over_pips_and_pips_over_the_systems(tmp_path):
    def build_cublas(path: str, status: int) -> Path:
        return build_mock_library(tmp_path / path / "libcublas.so.12", "libcublas.so.12", "cublasCreate_v2", status)

    loaded = build_cublas("framework", 7)
    build_cublas("site-packages/nvidia/cublas/lib", 8)
    system = build_cublas("system", 3)
    extension = build_mock_library(tmp_path / "site-packages/package/extension.so", "extension.so", "unused", 0)
    (tmp_path / "libcuda.so").symlink_to(Path(os.environ["LD_LIBRARY_PATH"], "libcuda.so"))
    for preloaded, expected in [
        ([extension, loaded], "CUBLAS_STATUS_INVALID_VALUE"),
        ([extension], "CUBLAS_STATUS_ARCH_MISMATCH"),
        ([], "CUDA out of memory. cublasCreate_v2"),
    ]:
        assert expected in read_loading_error(
            preloaded, LD_LIBRARY_PATH=system.parent, NYSTEP_CUDA_LIBRARY_PATH=tmp_path
        )
