"""Times a step through the JAX binding, against the C call and optax. Run it with scripts/bench jax_step.

Every JAX benchmark is jitted with its parameters and state donated, clips, decays, and is synchronized after each call.
"""

import argparse
import functools
import os
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax

import baselines
import nystep.jax
from baselines import LR, WEIGHT_DECAY, Model
from step import run_benchmarks
from timing import REFRESH_PERIOD, Benchmark, print_metric
from workloads import WORKLOADS

Step = Callable[[Any, Any, Any], tuple[Any, Any]]

OPTAX_BASELINES: dict[str, Callable[[], Any]] = {
    "adamw": lambda: optax.adamw(LR, weight_decay=WEIGHT_DECAY),
    # Its projections are not refreshed while it is timed, which biases the time in its favour.
    "galore": lambda: optax.contrib.galore(LR, rank=32, update_proj_gap=10**9, weight_decay=WEIGHT_DECAY),
    "muon": lambda: optax.contrib.muon(LR, weight_decay=WEIGHT_DECAY),
}
EQUIVALENT_RULES = {"adamw": "adamw", "galore": "clean", "muon": "muon"}


def copy_to_jax(model: Model, role: str) -> list[jax.Array]:
    """Copies in XLA's own memory. Kernels are flattened, so that all optimizers get the same matrices."""
    tensors = (tensor.flatten(1) if tensor.dim() > 2 else tensor for tensor in model.get_tensors(role))
    return [jax.device_put(tensor.numpy(), may_alias=False) for tensor in tensors]


def create_jitted(model: Model, grads: list[jax.Array], tx: Any, step: Step, step_count: int) -> Benchmark:
    params, function = copy_to_jax(model, "weights"), jax.jit(step, donate_argnums=(1, 2))
    # Past the first step, on which GaLore would take an exact SVD of every matrix.
    state = jax.tree.map(jax.numpy.copy, optax.tree.set(tx.init(params), count=jax.numpy.ones((), int)))

    def run_step() -> None:
        nonlocal params, state
        params, state = function(grads, state, params)
        params[0].block_until_ready()

    return Benchmark(run_step, step_count, sum(leaf.nbytes for leaf in jax.tree.leaves(state)))


def update_and_apply(tx: Any, grads: Any, state: Any, params: Any) -> tuple[Any, Any]:
    updates, state = tx.update(grads, state, params)
    return optax.apply_updates(params, updates), state


def run_refresh_period(tx: Any, grads: Any, state: Any, params: Any) -> tuple[Any, Any]:
    def run_iteration(_: object, carry: tuple[Any, Any]) -> Any:
        return tx.step(grads, carry[1], carry[0])

    params, state = jax.lax.fori_loop(0, REFRESH_PERIOD, run_iteration, (params, state))
    return params, state


def create_transformation(rule: str) -> nystep.jax.Transformation:
    return nystep.jax.optimizer(
        optax.constant_schedule(LR), rule=rule, refresh_first=2, clip_norm=1, weight_decay=WEIGHT_DECAY
    )


def run_binding_suite(model: Model, grads: list[jax.Array], arguments: argparse.Namespace) -> None:
    for rule in arguments.rule:
        tx, c_benchmark = create_transformation(rule), baselines.create_nystep(model, rule=rule)
        benchmarks = {
            "C call": c_benchmark,
            "step": create_jitted(model, grads, tx, tx.step, c_benchmark.step_count),
            "ten steps in a loop": create_jitted(model, grads, tx, functools.partial(run_refresh_period, tx), 1),
            "update + apply_updates": create_jitted(
                model, grads, tx, functools.partial(update_and_apply, tx), c_benchmark.step_count
            ),
        }
        print(f" rule {rule}")
        seconds = run_benchmarks(model, arguments.rounds, benchmarks).seconds
        seconds["step in a loop"] = seconds["ten steps in a loop"] / REFRESH_PERIOD
        for name in ("step", "step in a loop", "update + apply_updates"):
            if len(model.shapes) < 1000:
                print_metric(f"{name}: time relative to the C call", seconds[name] / seconds["C call"], maximum=1.05)
            else:
                overhead = (seconds[name] - seconds["C call"]) * 1e6 / len(model.shapes)
                print_metric(f"{name}: µs of overhead per tensor", overhead, maximum=2)


def run_dispatch_suite(model: Model, grads: list[jax.Array], arguments: argparse.Namespace) -> None:
    """Measures JAX's dispatch overhead for a call with these arrays."""
    params = copy_to_jax(model, "weights")
    function = jax.jit(lambda _, params: jax.lax.optimization_barrier(params), donate_argnums=1, keep_unused=True)

    def run_step() -> None:
        nonlocal params
        params = function(grads, params)
        params[0].block_until_ready()

    seconds = run_benchmarks(model, arguments.rounds, {"no-op jit": Benchmark(run_step, 20)}).seconds
    print_metric("µs per tensor", seconds["no-op jit"] * 1e6 / len(model.shapes))


def run_delta_suite(model: Model, grads: list[jax.Array], arguments: argparse.Namespace) -> None:
    """Measures what `update` adds to `step` under any rule: new memory for the updates, and `apply_updates`."""
    params = copy_to_jax(model, "weights")
    apply_updates = jax.jit(optax.apply_updates, donate_argnums=0)

    def run_apply_updates() -> None:
        nonlocal params
        params = jax.block_until_ready(apply_updates(params, grads))

    benchmarks = {
        "apply_updates": Benchmark(run_apply_updates, 3),
        # NumPy advises huge pages for it, as the handler does.
        "writing new memory": Benchmark(lambda: np.ones(model.weight_count, np.float32), 3),
    }
    run_benchmarks(model, arguments.rounds, benchmarks)


def run_compile_suite(_: Model, grads: list[jax.Array], __: argparse.Namespace) -> None:
    tx = create_transformation("clean")
    lowered = jax.jit(tx.step, donate_argnums=(1, 2)).lower(grads, tx.init(grads), grads)
    print_metric("seconds to compile step", Benchmark(lowered.compile).measure_step_seconds())


def run_optax_suite(model: Model, grads: list[jax.Array], arguments: argparse.Namespace) -> None:
    benchmarks = {}
    for name in arguments.peer:
        rule = EQUIVALENT_RULES[name]
        tx, optax_tx = create_transformation(rule), optax.chain(optax.clip_by_global_norm(1), OPTAX_BASELINES[name]())
        step_count = {"clean": REFRESH_PERIOD, "adamw": 3, "muon": 1}[rule]
        benchmarks[f"{rule} step"] = create_jitted(model, grads, tx, tx.step, step_count)
        benchmarks[f"optax {name}"] = create_jitted(
            model, grads, optax_tx, functools.partial(update_and_apply, optax_tx), min(step_count, 2)
        )
    results = run_benchmarks(model, arguments.rounds, benchmarks)
    for name in arguments.peer:
        results.print_speedup(f"{EQUIVALENT_RULES[name]} step", f"optax {name}")


SUITES = {
    "binding": (run_binding_suite, ["gpt2", "small"]),
    "dispatch": (run_dispatch_suite, ["small"]),
    "deltas": (run_delta_suite, ["gpt2"]),
    "compile": (run_compile_suite, ["small"]),
    "peers": (run_optax_suite, ["block", "gpt2"]),
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/bench jax_step", description=__doc__)
    parser.add_argument("--suite", nargs="+", choices=SUITES, default=list(SUITES))
    parser.add_argument("--workload", nargs="+", choices=WORKLOADS, help="overrides each suite's workloads")
    parser.add_argument("--rule", nargs="+", default=["clean", "adamw"], help="for the binding suite")
    parser.add_argument("--peer", nargs="+", choices=OPTAX_BASELINES, default=list(OPTAX_BASELINES))
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    for name in arguments.suite:
        suite, workloads = SUITES[name]
        for workload in arguments.workload or workloads:
            model = Model(WORKLOADS[workload]())
            size = f"{len(model.shapes)} tensors, {model.weight_count / 1e6:.1f}M weights"
            print(f"{name}, {workload}: {size}, {len(os.sched_getaffinity(0))} threads", flush=True)
            suite(model, copy_to_jax(model, "grads"), arguments)


if __name__ == "__main__":
    main()
