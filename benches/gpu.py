"""Times a step on a GPU through each interface, against PyTorch's and Optax's. scripts/gpu-check runs it.

The optimizers are interleaved. A sample is a full refresh period, synchronized at both ends, and each time is a
median. All of them clip the gradients' norm.
"""

import argparse
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

import nystep.torch
from capi import Optimizer, ffi
from timing import REFRESH_PERIOD, Benchmark, measure_medians
from workloads import GPU_WORKLOADS, Shapes

ADAMW, MUON, OPTAX = "clip + fused AdamW", "clip + torch.optim.Muon", "clip + optax.adamw"
OPTIONS: dict[str, Any] = {"clip_norm": 1, "weight_decay": 0.1, "refresh_first": 2}
Step = Callable[[], object]


@dataclass
class Entry:
    name: str
    step: Step
    baseline: str
    synchronize: Step = torch.cuda.synchronize


def create_weights(shapes: Shapes, dtype: torch.dtype) -> list[torch.Tensor]:
    weights = [torch.randn(shape, device="cuda", dtype=dtype, requires_grad=True) for shape in shapes]
    for tensor in weights:
        tensor.grad = torch.randn_like(tensor)
    return weights


def bind_c_api(weights: list[torch.Tensor], refresh: int = 0, **options: object) -> Step:
    optimizer = Optimizer(weights, device="cuda", **OPTIONS | options)
    stream = ffi.cast("void *", torch.cuda.current_stream().cuda_stream)
    return optimizer.bind([tensor.grad for tensor in weights], 1e-4, stream=stream, refresh=refresh)


def bind_pytorch(weights: list[torch.Tensor], **options: Any) -> Step:
    return nystep.torch.Optimizer(weights, 1e-4, **OPTIONS | options).step


def bind_graph(weights: list[torch.Tensor]) -> Step:
    step, graph = bind_pytorch(weights, capturable=True), torch.cuda.CUDAGraph()
    step()
    with torch.cuda.graph(graph):
        step()

    def replay(_optimizer: Step = step) -> None:
        """The graph uses the optimizer's memory, so the default argument keeps it alive."""
        graph.replay()

    return replay


def bind_baseline(weights: list[torch.Tensor], optimizer: torch.optim.Optimizer) -> Step:
    def step() -> None:
        torch.nn.utils.clip_grad_norm_(weights, 1.0, foreach=True)
        optimizer.step()

    return step


def create_torch_entries(shapes: Shapes, dtype: torch.dtype, suites: list[str]) -> list[Entry]:
    weights = create_weights(shapes, dtype)
    entries = [
        Entry(ADAMW, bind_baseline(weights, torch.optim.AdamW(weights, 1e-4, fused=True)), ADAMW),
        Entry("clean, C", bind_c_api(weights), ADAMW),
        Entry("clean, PyTorch", bind_pytorch(weights), ADAMW),
        Entry("adamw, PyTorch", bind_pytorch(weights, rule="adamw"), ADAMW),
    ]
    if "variants" in suites:
        entries += [
            Entry("clean, PyTorch graph", bind_graph(weights), ADAMW),
            Entry("clean, every step a refresh", bind_c_api(weights, refresh_every=1), ADAMW),
            Entry("clean, tf32=off", bind_c_api(weights, tf32="off"), ADAMW),
            Entry("clean, rank 128", bind_c_api(weights, rank=128), ADAMW),
        ]
    if "muon" in suites:
        matrices = [tensor for tensor in weights if tensor.dim() == 2]
        entries += [
            Entry(MUON, bind_baseline(matrices, torch.optim.Muon(matrices, 1e-4)), MUON),
            Entry("muon, PyTorch", bind_pytorch(matrices, rule="muon", role="hidden"), MUON),
            Entry("clean-polar, PyTorch", bind_pytorch(matrices, rule="clean-polar", role="hidden"), MUON),
        ]
    return entries


def create_jax_entries(shapes: Shapes) -> list[Entry]:
    import jax
    import optax

    import nystep.jax

    by_shape = {shape: jax.random.normal(jax.random.key(0), shape) for shape in set(shapes)}
    gradients = [by_shape[shape].copy() for shape in shapes]

    def create_entry(name: str, init: Callable[[Any], Any], step: Callable[..., Any]) -> Entry:
        params = [gradient.copy() for gradient in gradients]
        carry, compiled = [params, init(params)], jax.jit(step, donate_argnums=(1, 2))

        def take_step() -> None:
            carry[:] = compiled(gradients, carry[1], carry[0])

        return Entry(name, take_step, OPTAX, lambda: jax.block_until_ready(carry))

    adamw = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-4))

    def step_adamw(gradients: Any, state: Any, params: Any) -> tuple[Any, Any]:
        updates, state = adamw.update(gradients, state, params)
        return optax.apply_updates(params, updates), state

    clean = nystep.jax.optimizer(1e-4, **OPTIONS)
    return [create_entry(OPTAX, adamw.init, step_adamw), create_entry("clean, JAX", clean.init, clean.step)]


def print_times(entries: list[Entry], round_count: int) -> None:
    benchmarks = {entry.name: Benchmark(entry.step, REFRESH_PERIOD, synchronize=entry.synchronize) for entry in entries}
    times = measure_medians(benchmarks, round_count, delay=0)
    for entry in entries:
        speedup = times[entry.baseline] / times[entry.name]
        comparison = "" if entry.name == entry.baseline else f"{speedup:7.2f} times as fast as {entry.baseline}"
        print(f"  {entry.name:<28}{times[entry.name] * 1e3:9.3f} ms{comparison}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workload", nargs="+", choices=GPU_WORKLOADS, default=["llama-1b", "gpt2"])
    parser.add_argument("--dtype", nargs="+", choices=["float32", "bfloat16"], default=["float32"])
    parser.add_argument("--suite", nargs="*", choices=["variants", "muon", "jax"], default=[], help="further entries")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    for name in arguments.workload:
        shapes = GPU_WORKLOADS[name]()
        for dtype in arguments.dtype:
            print(f"{name}, {dtype}, on {torch.cuda.get_device_name()}")
            suites = arguments.suite if dtype == "float32" else []
            print_times(create_torch_entries(shapes, getattr(torch, dtype), suites), arguments.rounds)
            torch.cuda.empty_cache()
            if "jax" in suites:
                print_times(create_jax_entries(shapes), arguments.rounds)


if __name__ == "__main__":
    main()
