"""CUDA-specific behavior. scripts/test-cuda runs these tests on the emulator, and scripts/gpu-check on a GPU."""

import contextlib
import gc

import pytest
import torch

import device
from capi import TORCH_DTYPE_CODES, Optimizer, ffi, lib
from device import HostOptimizer, Mirror, Stream
from support import (
    are_identical,
    assert_rejected,
    compute_max_error,
    compute_relative_error,
    compute_update,
    each_dtype,
    each_rule,
    make_decaying_gradients,
    make_rule_inputs,
    snapshot_optimizer,
)

emulator_only = pytest.mark.skipif(
    not device.IS_EMULATED, reason="it reads the emulator's counts, or needs its devices"
)
SHAPES = [(40, 24), (24,), (24, 56)]


class ResidentOptimizer:
    """An optimizer whose tensors stay on the device. It does not synchronize after a step."""

    def __init__(self, shapes=SHAPES, **options):
        self.optimizer = Optimizer([torch.ones(shape) for shape in shapes], **{"rank": 8, "refresh_every": 4} | options)
        self.stream, generator = self.optimizer.stream, torch.Generator().manual_seed(1)
        self.weights = [Mirror(weights, self.stream) for weights in self.optimizer.weights]
        self.grads = [Mirror(torch.randn(shape, generator=generator), self.stream) for shape in shapes]
        self.fields = {"stream": self.stream.pointer}
        if options.get("state") == "host":
            arrays = [array for index in range(len(shapes)) for array in self.optimizer.get_state(index).values()]
            self.fields["state"] = [Mirror(array, self.stream) for array in arrays]
        self.stream.synchronize()

    def step(self, lr=0.01, **fields):
        fields = {"weights": self.weights} | self.fields | fields
        self.optimizer.bind(fields.pop("grads", self.grads), lr, **fields)()

    def read_result(self):
        self.optimizer.get_outcome()
        for weights in self.weights:
            weights.download()
        self.stream.synchronize()
        return snapshot_optimizer(self.optimizer)

    def upload_hyperparameters(self, row, dtype=torch.float64):
        """Returns a device table that holds `row`, and the step fields that pass it."""
        table = Mirror(torch.tensor(row, dtype=dtype), self.stream)
        fields = {"numbers_count": 1, "numbers_dtype": TORCH_DTYPE_CODES[dtype], "numbers_device": lib.NYS_DEVICE_CUDA}
        return table, {"numbers": ffi.cast("void *", table.data_ptr()), **fields}


@contextlib.contextmanager
def count_driver_calls():
    gc.collect()
    before, differences = device.get_emulator_counts(), {}
    yield differences
    differences |= {name: count - before[name] for name, count in device.get_emulator_counts().items()}


@each_rule
@each_dtype
def test_a_checkpoint_moves_between_the_cpu_and_the_gpu(rule, dtype):
    gradients, options = make_rule_inputs(rule, 12, dtype)
    options |= {"refresh_every": 3, "eps": 1.0 if rule == "clean-core" else 1e-8}
    # With a different dither on the two devices, 4-bit codes would differ by about 0.1.
    tolerance = 0.02 if options.pop("momentum_bits", None) else 2e-3

    def run_segments(optimizer_types):
        weights, checkpoint = torch.zeros(gradients[0].shape, dtype=torch.promote_types(dtype, torch.float32)), None
        for segment_index, optimizer_type in enumerate(optimizer_types):
            optimizer = optimizer_type(**options)
            optimizer.add(weights, like=gradients[0])
            if checkpoint:
                optimizer.loads(checkpoint)
                assert optimizer.dumps() == checkpoint
            for gradient in gradients[4 * segment_index : 4 * segment_index + 4]:
                optimizer.step([gradient], 1.0)
            checkpoint = optimizer.dumps()
        assert optimizer.get_summary().steps_applied == 12
        return weights

    assert (
        compute_relative_error(run_segments([Optimizer, HostOptimizer, Optimizer]), run_segments([HostOptimizer] * 3))
        < tolerance
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("rule", ["clean", "adamw", "muon"])
def test_stochastic_rounding_draws_the_cpus_noise(rule, transposed, dtype):
    gradient, start = torch.randn(64, 48).to(dtype), torch.randn(64, 48).to(dtype)
    start = start.T.contiguous().T if transposed else start
    cpu, gpu = (optimizer_type(rule=rule, rank=8) for optimizer_type in (HostOptimizer, Optimizer))
    for optimizer in (cpu, gpu):
        optimizer.add(start.clone(), like=gradient)
        optimizer.step([gradient], torch.finfo(dtype).eps / 4)
    assert (gpu.weights[0] != start).float().mean() > 0.1
    assert (gpu.weights[0] != cpu.weights[0]).float().mean() < 0.003


@pytest.mark.parametrize(
    ("shape", "rank", "transposed", "steps"),
    [
        ((128, 96), 16, False, 12),
        ((131, 77), 5, True, 12),
        ((300, 260), 40, False, 3),
        ((772, 801), 8, True, 2),
        ((801, 772), 8, False, 2),
    ],
)
def test_exact_products_give_the_cpus_result_and_tensor_cores_stay_close(shape, rank, transposed, steps):
    """The last two shapes span several blocks on each side."""
    gradients = [
        gradient.T.contiguous().T if transposed else gradient for gradient in make_decaying_gradients(shape, steps)
    ]
    results = []
    for optimizer_type, tf32 in [(HostOptimizer, "off"), (Optimizer, "off"), (Optimizer, "on")]:
        optimizer = optimizer_type([torch.zeros_like(gradients[0])], rank=rank, tf32=tf32)
        results.append([compute_update(optimizer, gradient) for gradient in gradients])
    cpu, exact, fast = results
    assert compute_max_error(exact, cpu) < 2e-4 and 0 < compute_max_error(fast, exact) < 3e-2


@pytest.mark.parametrize("rule", ["clean", "adamw", "muon", "soap"])
def test_two_runs_give_the_same_bits(rule):
    results = []
    for _ in range(2):
        run = ResidentOptimizer([(300, 140), (40_000,), (20, 900)], rule=rule, tf32="on", clip_norm=1, max_side=300)
        for _ in range(5):
            run.step()
        results.append(run.read_result())
    assert are_identical(*results)


@pytest.mark.parametrize("rank", [32, 33, 65])
def test_ranks_on_each_side_of_the_limit_of_shared_memory(rank):
    """The merge's eigenproblem has order 2 * rank. It uses shared memory up to order 64, and scratch above it."""
    gradients = make_decaying_gradients((150, 140), 3, decay=0.98)
    cpu, gpu = (optimizer_type([torch.zeros(150, 140)], rank=rank) for optimizer_type in (HostOptimizer, Optimizer))
    for gradient in gradients:
        cpu.step([gradient], 1.0)
        gpu.step([gradient], 1.0)
    assert compute_relative_error(gpu.weights[0], cpu.weights[0]) < 2e-4


def test_matrices_that_need_several_batch_groups_match_separate_steps():
    """Each matrix needs two full-size temporaries, so the total scratch exceeds the limit of a batch group."""
    shapes, options = [(2, 300_000)] * 35 + [(3, 200_000)], {"rule": "muon", "ns_steps": 1}
    grads = [torch.randn(shape, dtype=torch.float64) for shape in shapes]
    batched, separate = (Optimizer(list(map(torch.zeros_like, grads)), **options) for _ in range(2))
    assert batched.get_summary().scratch_bytes < 0.95 * sum(2 * grad.nbytes for grad in grads)
    batched.step(grads, 1.0)
    for index in (0, 34, 35):
        separate.step([grads[index]], 1.0, ids=[index])
        # cuBLAS may select another kernel, and so another order of summation, for a batch of another size.
        error = compute_relative_error(batched.weights[index], separate.weights[index])
        assert error <= (0 if device.IS_EMULATED else 1e-4)


@emulator_only
@each_rule
@pytest.mark.parametrize("state", ["handle", "host"])
def test_an_ordinary_step_neither_waits_nor_allocates_nor_copies(rule, state):
    run = ResidentOptimizer([*SHAPES, (140, 150)], rule=rule, state=state, clip_norm=1)
    run.step()
    run.step()
    with count_driver_calls() as counts:
        run.step()
    # With caller-owned state the host cannot predict the first step, on which soap calls cuSOLVER.
    expected_waits = rule == "soap" and state == "host"
    assert (counts["waits"], counts["copies"], counts["allocations"]) == (expected_waits, expected_waits, 0)
    assert run.optimizer.get_summary().steps_applied == 3


@emulator_only
@pytest.mark.parametrize("rule", ["clean", "adamw"])
def test_launches_do_not_grow_with_the_parameters_or_their_shapes(rule):
    launches = []
    for shapes in (SHAPES, SHAPES * 40, [(40 + extra, 24) for extra in range(20)] + SHAPES):
        run = ResidentOptimizer(shapes, rule=rule, refresh_every=100)
        for _ in range(2):
            run.step()
        with count_driver_calls() as counts:
            run.step()
        launches.append(counts["launches"])
        run.optimizer.get_outcome()
    assert launches[0] == launches[1] == launches[2] <= 32


@emulator_only
def test_a_handle_frees_all_its_allocations_and_leaves_no_context_current():
    module_owner = Optimizer()
    with count_driver_calls() as counts:
        run = ResidentOptimizer([*SHAPES, (140, 150)], rule="soap")
        run.step()
        assert device.create_handle("cuCtxGetCurrent") == 0
        del run
        gc.collect()
    assert counts["live"] == 0 and module_owner.handle


def test_steps_on_different_streams_run_in_order():
    single_stream, two_streams = ResidentOptimizer(), ResidentOptimizer()
    streams = [Stream(), Stream()]
    for step in range(6):
        single_stream.step()
        two_streams.step(stream=streams[step % 2].pointer)
    streams[1].synchronize()
    assert are_identical(single_stream.read_result(), two_streams.read_result())


@pytest.mark.parametrize("rule", ["clean", "clean-core", "adamw", "muon"])
def test_one_graph_replays_every_kind_of_step_with_new_hyperparameters(rule):
    """The device evaluates the refresh schedule. Eager steps between replays do not affect the graph."""
    eager, graphed = (ResidentOptimizer([*SHAPES, (140, 150)], rule=rule, beta1=0.9, beta2=0.99) for _ in range(2))
    table, fields = graphed.upload_hyperparameters([0.0, 0.9, 0.99, 1e-8, 0.0, 1.0])
    eager.step()
    graphed.step()
    replay = graphed.stream.capture(lambda: graphed.step(**fields))
    for step in range(2, 10):
        eager.step(0.01 / step)
        table.tensor[0] = 0.01 / step
        table.upload()
        graphed.step(0.01 / step) if step in (5, 7) else replay()
        graphed.stream.synchronize()
    assert are_identical(eager.read_result(), graphed.read_result())
    assert graphed.optimizer.get_summary().steps_applied == 9


def test_a_step_that_allocates_or_waits_is_not_captured():
    for options, fragments in [
        ({}, "first step"),
        ({"nonfinite": "error"}, "nonfinite"),
        ({"rule": "soap"}, "cuSOLVER"),
    ]:
        run = ResidentOptimizer(**options)
        if options:
            run.step()
        with assert_rejected(lib.NYS_UNSUPPORTED, fragments):
            run.stream.capture(run.step)
    run.stream.capture(lambda: run.step(refresh=lib.NYS_REFRESH_NEVER))()
    assert run.optimizer.get_summary().steps_applied == 2


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    ("column", "invalid_value"), [(0, float("nan")), (0, -1.0), (1, 1.0), (3, 0.0), (5, float("inf"))]
)
def test_device_hyperparameters_are_used_and_invalid_ones_skip_the_step(column, invalid_value, dtype):
    row = [2.0**-6, 0.75, 0.875, 2.0**-10, 0.25, 0.5]
    from_options, from_table = (
        ResidentOptimizer(beta1=0.75, beta2=0.875, eps=2.0**-10, weight_decay=0.25),
        ResidentOptimizer(),
    )
    from_options.step(row[0], grad_multiplier=0.5)
    table, fields = from_table.upload_hyperparameters(row, dtype)
    from_table.step(**fields)
    assert are_identical(from_options.read_result(), from_table.read_result())
    table.tensor[column] = invalid_value
    table.upload()
    from_table.step(**fields)
    status, message = from_table.optimizer.get_outcome()
    assert (
        status == lib.NYS_SKIPPED
        and "numbers" in message
        and are_identical(from_options.read_result(), from_table.read_result())
    )


def test_a_hundred_consecutive_skips_fail_the_next_step_that_detects_them():
    nonfinite_gradient, optimizer = torch.full((5,), float("nan")), Optimizer()
    optimizer.add(torch.ones(5), "w")
    with assert_rejected(lib.NYS_NONFINITE, "of the last 200 steps", '"w"'):
        for _ in range(101):
            optimizer.step([nonfinite_gradient], 0.1)
    assert optimizer.get_summary().steps_skipped >= 100
    for _ in range(2):
        optimizer.step([torch.ones(5)], 0.1)
    assert optimizer.get_outcome() == (lib.NYS_OK, "")


def test_nonfinite_error_waits_and_fails():
    optimizer = Optimizer([torch.ones(5)], nonfinite="error")
    with assert_rejected(lib.NYS_NONFINITE, '"param0"', "not finite"):
        optimizer.step([torch.full((5,), float("inf"))], 0.1)
    assert optimizer.weights[0].eq(1).all() and not optimizer.get_state()["counts"].any()


def test_host_memory_is_rejected_by_name():
    run, host = ResidentOptimizer(state="host"), torch.zeros(24, 56)
    run.step()
    before = run.read_result()
    for role, fields in [
        ("weights", {"weights": [*run.weights[:2], host]}),
        ("gradient", {"grads": [*run.grads[:2], host]}),
        ("change", {"changes": [None, None, host]}),
        ("counts", {"state": [*run.fields["state"][:-1], host]}),
    ]:
        with assert_rejected(lib.NYS_INVALID_ARGUMENT, role, '"param2"', "GPU's memory"):
            run.step(**fields)
    with assert_rejected(lib.NYS_INVALID_ARGUMENT, "numbers", "GPU's memory"):
        run.step(numbers=ffi.cast("void *", host.data_ptr()), numbers_count=1, numbers_device=lib.NYS_DEVICE_CUDA)
    assert are_identical(before, run.read_result()) and run.optimizer.get_summary().steps_applied == 1


@emulator_only
def test_devices_are_chosen_by_ordinal_or_by_context_and_never_mixed():
    run, other = ResidentOptimizer(), Stream(1)
    other_device_gradient = Mirror(torch.zeros(24), other)
    other.synchronize()
    with assert_rejected(lib.NYS_INVALID_ARGUMENT, '"param1"', "on GPU 1"):
        run.step(grads=[None, other_device_gradient, None])
    with assert_rejected(lib.NYS_INVALID_ARGUMENT, "stream", "GPU 0"):
        run.step(stream=other.pointer)
    with device.use_device(1):
        from_context = ResidentOptimizer()
        assert device.create_handle("cuCtxGetCurrent") == device._contexts[1]
    for run in (from_context, ResidentOptimizer(device="cuda:1")):
        with assert_rejected(lib.NYS_INVALID_ARGUMENT, "on GPU 0", "runs on GPU 1"):
            run.step(stream=other.pointer)
    with assert_rejected(lib.NYS_UNSUPPORTED, "capability 7"):
        Optimizer(device="cuda:2")


def test_a_missing_device_and_out_of_memory_return_a_status():
    with assert_rejected(lib.NYS_UNSUPPORTED, "no GPU 99"):
        Optimizer(device="cuda:99")
    optimizer = Optimizer(rule="soap", max_side=65536)
    for _ in range(64):
        optimizer.add(torch.zeros(60_000, 2))
    with assert_rejected(lib.NYS_OUT_OF_MEMORY, "GPU 0", "state"):
        optimizer.step([torch.zeros(60_000, 2)] * 64, 0.1)
