"""Measures a sharded JAX step on host devices, against optax.adamw. Run it with scripts/bench jax_sharding.

Memory is XLA's count for one device: the arguments, the results that are not donated, and the temporaries.
"""

import argparse
import math
from typing import Any

import jax
import numpy as np
import optax
from jax import P
from jax.sharding import NamedSharding

import nystep.jax
from timing import REFRESH_PERIOD, Benchmark, measure_medians
from workloads import get_gpt2_block_shapes

SHAPES = get_gpt2_block_shapes() * 12
LAYOUTS = {"rows over 2": (2, 1), "rows over 8": (8, 1), "columns over 4": (1, 4), "4 x 2": (4, 2)}


def create_params(sizes: tuple[int, int]) -> list[jax.ShapeDtypeStruct]:
    mesh = jax.make_mesh(sizes, ("x", "y"), devices=jax.devices("cpu")[: math.prod(sizes)])
    specs = {1: P(("x", "y")), 2: P("x", "y")}
    return [
        jax.ShapeDtypeStruct(shape, np.float32, sharding=NamedSharding(mesh, specs[len(shape)])) for shape in SHAPES
    ]


def create_zeros(params: Any) -> Any:
    return jax.tree.map(lambda leaf: jax.numpy.zeros(leaf.shape, leaf.dtype, device=leaf.sharding), params)


def compile_step(tx: Any, params: Any) -> Any:
    def take_step(params: Any, state: Any, grads: Any) -> Any:
        if isinstance(tx, nystep.jax.Transformation):
            return tx.step(grads, state, params)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    return jax.jit(take_step, donate_argnums=(0, 1)).lower(params, tx.init(create_zeros(params)), params).compile()


def count_peak_bytes(compiled: Any) -> int:
    memory = compiled.memory_analysis()
    held_bytes = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    return int(held_bytes + memory.temp_size_in_bytes)


def create_benchmark(tx: Any, abstract_params: list[jax.ShapeDtypeStruct]) -> Benchmark:
    rng = np.random.default_rng(0)
    params, grads = (
        [jax.device_put(rng.random(leaf.shape, np.float32) - 0.5, leaf.sharding) for leaf in abstract_params]
        for _ in range(2)
    )
    state = tx.init(params)
    step = compile_step(tx, abstract_params)

    def run_step() -> None:
        nonlocal params, state
        params, state = jax.block_until_ready(step(params, state, grads))

    return Benchmark(run_step, REFRESH_PERIOD)


def run_memory_suite(arguments: argparse.Namespace) -> None:
    optimizers = {"optax.adamw": optax.adamw(1e-3)}
    optimizers |= {rule: nystep.jax.optimizer(1e-3, rule=rule) for rule in arguments.rule}
    for layout, sizes in LAYOUTS.items():
        peaks = {name: count_peak_bytes(compile_step(tx, create_params(sizes))) for name, tx in optimizers.items()}
        print(f"{layout}: " + ", ".join(f"{name} {peak / 2**20:.1f} MiB" for name, peak in peaks.items()), flush=True)


def run_time_suite(arguments: argparse.Namespace) -> None:
    """Two devices with one thread each, against one device with two."""
    for rule in arguments.rule:
        benchmarks = {
            label: create_benchmark(
                nystep.jax.optimizer(1e-3, rule=rule, refresh_first=2, threads=2 // math.prod(sizes)),
                create_params(sizes),
            )
            for label, sizes in {"one device": (1, 1), "rows over 2": (2, 1)}.items()
        }
        seconds = measure_medians(benchmarks, arguments.rounds)
        print(f"{rule}: " + ", ".join(f"{label} {value * 1e3:.0f} ms" for label, value in seconds.items()), flush=True)


def main() -> None:
    suites = {"memory": run_memory_suite, "time": run_time_suite}
    parser = argparse.ArgumentParser(prog="scripts/bench jax_sharding", description=__doc__)
    parser.add_argument("--suite", nargs="+", choices=suites, default=list(suites))
    parser.add_argument("--rule", nargs="+", default=["clean", "clean-polar", "adamw"])
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    jax.config.update("jax_num_cpu_devices", 8)
    for name in arguments.suite:
        suites[name](arguments)


if __name__ == "__main__":
    main()
