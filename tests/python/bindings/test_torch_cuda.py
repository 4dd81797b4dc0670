"""The PyTorch binding on a real GPU: its allocator, its streams and its graphs."""

import copy
import gc
import weakref
from collections.abc import Callable, Sequence

import pytest
import torch
from torch import nn

from nystep.torch import Optimizer
from support import are_identical
from torch_support import get_params, needs_gpu

pytestmark = needs_gpu
SHAPES = [(40, 24), (24,), (200, 264)]


def create_optimizer(shapes: Sequence[tuple[int, ...]] = SHAPES, **options: object) -> Optimizer:
    """Returns an optimizer whose parameters and gradients depend only on `shapes`."""
    torch.manual_seed(0)
    params = [nn.Parameter(torch.randn(shape, device="cuda")) for shape in shapes]
    for param in params:
        param.grad = torch.randn_like(param)
    return Optimizer(params, **{"lr": 0.01, "rank": 8, "refresh_every": 5, "refresh_first": 1} | options)


def take_steps(optimizer: Optimizer, count: int) -> None:
    """Synchronizes after each step, so that the library reads the step counts as early as possible."""
    for _ in range(count):
        optimizer.step()
        torch.cuda.synchronize()


def warm_up(step: Callable[[], object]) -> None:
    """Runs `step` on a side stream, as PyTorch's manual does before a capture."""
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        step()
    torch.cuda.synchronize()


def test_the_workspace_comes_from_the_caching_allocator():
    optimizer = create_optimizer([(2048, 2048)], rule="muon")
    take_steps(optimizer, 1)
    gc.collect()
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    take_steps(optimizer, 1)
    assert torch.cuda.max_memory_allocated() - before > 0.9 * optimizer.report().scratch_bytes
    assert torch.cuda.memory_allocated() == before


def test_out_of_memory_raises_pytorchs_error_and_changes_nothing():
    optimizer, reference_optimizer = (create_optimizer([(4096, 4096)], rule="muon") for _ in range(2))
    take_steps(optimizer, 1)
    take_steps(reference_optimizer, 2)
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(1e-6)
    try:
        # A new stream has no cached blocks.
        with pytest.raises(torch.OutOfMemoryError, match=r" out of memory\."):
            warm_up(optimizer.step)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    take_steps(optimizer, 1)
    assert are_identical(get_params(optimizer), get_params(reference_optimizer))


@pytest.mark.parametrize("rule", ["clean", "adamw", "muon", "soap"])
@pytest.mark.parametrize("lr_device", [None, "cpu", "cuda"])
def test_an_ordinary_step_returns_while_the_gpu_is_busy(rule, lr_device):
    lr = 0.01 if lr_device is None else torch.tensor(0.01, device=lr_device)
    optimizer = create_optimizer(rule=rule, lr=lr, refresh_every=100)
    take_steps(optimizer, 1)
    _state_dict = optimizer.state_dict()
    take_steps(optimizer, 4)
    sleep_event = torch.cuda.Event()
    torch.cuda._sleep(1_000_000_000)
    sleep_event.record()
    optimizer.step()
    optimizer.step()
    assert not sleep_event.query()
    assert optimizer.report().steps_applied == 7


@pytest.mark.parametrize("rule", ["clean", "soap"])
def test_steps_follow_edits_of_the_state(rule):
    results = []
    for is_prediction_enabled in (True, False):
        optimizer = create_optimizer(rule=rule)
        take_steps(optimizer, 1)
        held_state = list(optimizer.state.values())
        for step in range(2, 32):
            if step == 7:
                for array in held_state[0].values():
                    array.zero_()
            elif step == 13:
                held_state[2]["counts"][0] -= 2
            elif step == 19:
                held_state[2].clear()
            elif step == 25:
                saved = copy.deepcopy(optimizer.state_dict())
                saved["state"][0]["counts"] += 1
                optimizer.load_state_dict(saved)
            if not is_prediction_enabled:
                assert optimizer.state
            take_steps(optimizer, 1)
        assert optimizer.report().steps_skipped == 0
        results.append(get_params(optimizer))
    assert are_identical(*results)


@pytest.mark.parametrize("rule", ["clean", "adamw", "muon"])
def test_a_graph_replays_steps_with_a_tensor_learning_rate(rule):
    eager, graphed = (
        create_optimizer(rule=rule, lr=torch.tensor(0.01, device="cuda"), clip_norm=1, capturable=capturable)
        for capturable in (False, True)
    )
    warm_up(eager.step)
    warm_up(graphed.step)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        graphed.step()
    for step in range(2, 13):
        for optimizer in (eager, graphed):
            optimizer.param_groups[0]["lr"].fill_(0.01 / step)
        eager.step()
        graphed.step() if step == 7 else graph.replay()
    assert graphed.report().steps_applied == 12
    assert are_identical(get_params(eager), get_params(graphed))


def test_a_graph_replays_the_backward_pass_and_a_grad_scaler():
    def run_training(is_captured: bool) -> tuple[list[torch.Tensor], float]:
        optimizer = create_optimizer(lr=torch.tensor(0.01, device="cuda"), capturable=is_captured)
        scaler, factor = torch.amp.GradScaler(init_scale=256.0), torch.ones((), device="cuda")

        def step() -> None:
            optimizer.zero_grad()
            scaler.scale(factor * sum(param.sin().sum() for param in get_params(optimizer))).backward()
            scaler.step(optimizer)
            scaler.update()

        warm_up(step)
        graph = torch.cuda.CUDAGraph()
        if is_captured:
            optimizer.zero_grad()
            with torch.cuda.graph(graph):
                step()
        for index in range(8):
            factor.fill_(torch.inf if index == 2 else 1.0)
            graph.replay() if is_captured else step()
        report = optimizer.report()
        assert (report.steps_applied, report.steps_skipped) == (8, 1)
        return get_params(optimizer), scaler.get_scale()

    (eager, eager_scale), (graphed, graphed_scale) = run_training(False), run_training(True)
    assert eager_scale == graphed_scale == 128.0 and are_identical(eager, graphed)


@pytest.mark.parametrize(
    ("options", "step_count", "pattern"),
    [
        ({}, 1, "capturable=True"),
        ({"capturable": True}, 0, "take one step"),
        ({"capturable": True, "lr": torch.tensor(0.01)}, 1, "CPU tensor"),
        ({"capturable": True, "nonfinite": "error"}, 1, "nonfinite=error"),
    ],
)
def test_a_rejected_step_leaves_the_capture_valid(options, step_count, pattern):
    optimizer, counter = create_optimizer(**options), torch.zeros((), device="cuda")
    take_steps(optimizer, step_count)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        counter.add_(1)
        with pytest.raises((RuntimeError, ValueError), match=pattern):
            optimizer.step()
    graph.replay()
    take_steps(optimizer, 1)
    assert counter.item() == 1 and optimizer.report().steps_applied == step_count + 1


def test_an_optimizer_can_be_freed_during_an_unrelated_capture():
    optimizer, counter = create_optimizer(rule="soap"), torch.zeros((), device="cuda")
    take_steps(optimizer, 2)
    handle, graph = weakref.ref(optimizer._binding.handle), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        counter.add_(1)
        del optimizer
        gc.collect()
        counter.add_(1)
    graph.replay()
    assert handle() is None and counter.item() == 2
