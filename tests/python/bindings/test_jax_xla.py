"""The XLA handlers: their ABI, memory, threads, lifetime, devices and use in other processes."""

import contextlib
import ctypes
import gc
import json
import os
import pickle
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from capi import ROOT
from jax_support import assert_trees_close, make_tree, make_trees, run_steps, run_updates, stack_trees
from nystep._library import LIBRARY
from nystep.jax import TARGET, optimizer
from support import each_rule

LARGE_SHAPES = {"bias": (512,), "down": (1024, 512), "up": (512, 1024)}
"""Large enough for a handle to use its thread pool."""


def get_command_output(*command, **arguments):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, timeout=300, **arguments).stdout


def test_the_declarations_agree_with_jaxlibs_header(tmp_path):
    source = ROOT / "src/ffi/xla/abi.rs"
    expression_pairs = [(name, name) for name in re.findall(r"pub const (\w+)", source.read_text("utf-8"))]
    for name, body in re.findall(r"pub struct (\w+) \{(.*?)\n\}", source.read_text("utf-8"), re.DOTALL):
        for field in re.findall(r"pub ([\w#]+):", body):
            c_field = field.removeprefix("r#")
            expression_pairs.append((f"offsetof({name}, {c_field})", f"offset_of!({name}, {field})"))
            expression_pairs.append((f"sizeof((({name} *)0)->{c_field})", f"width(|s: &{name}| &s.{field})"))
    assert len(expression_pairs) > 150
    print_statements = "".join(f'println!("{{}}", {rust_expression});' for _, rust_expression in expression_pairs)
    (tmp_path / "facts.rs").write_text(f"""
        #[path = "{source}"] mod abi;
        use {{abi::*, std::mem::offset_of}};
        fn width<S, F>(_: fn(&S) -> &F) -> usize {{ size_of::<F>() }}
        fn main() {{ {print_statements} }}
    """)
    get_command_output("rustc", "--edition=2024", "--cap-lints=allow", "facts.rs", cwd=tmp_path)
    values = get_command_output(tmp_path / "facts").split()
    assertions = [
        f'_Static_assert({c_expression} == {value}, "{c_expression}");'
        for (c_expression, _), value in zip(expression_pairs, values, strict=True)
    ]
    # The library declares the version of the oldest supported JAX. Later minor versions append fields and rename.
    text = "\n".join(assertions).replace("XLA_FFI_API_MINOR ==", "XLA_FFI_API_MINOR >=")
    header = Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h").read_text("utf-8")
    for old_name, new_name in [
        ("XLA_FFI_Extension_Base", "XLA_FFI_InternalExtension"),
        ("XLA_FFI_Error_GetMessage", "XLA_FFI_Error_GetDetails"),
        ("XLA_FFI_ExecutionContext_Get", "XLA_FFI_InvokeContext_Get"),
    ]:
        if new_name in header:
            text = text.replace(old_name, new_name)
    (tmp_path / "facts.c").write_text(f'#include "xla/ffi/api/c_api.h"\n{text}')
    get_command_output("cc", "-fsyntax-only", f"-I{jax.ffi.include_dir()}", "facts.c", cwd=tmp_path)


def get_addresses(arrays):
    return [shard.data.unsafe_buffer_pointer() for array in arrays for shard in array.addressable_shards]


@pytest.mark.parametrize("rule", ["clean", "adamw"])
@pytest.mark.parametrize("form", ["step", "scan", "update", "replicated"])
def test_donated_weights_and_state_are_not_copied_and_no_python_runs(rule, form):
    tx, (params, grads) = optimizer(optax.constant_schedule(0.01), rule=rule), make_trees(2, shapes=LARGE_SHAPES)
    state = tx.init(params)
    if form == "replicated":
        replicated = NamedSharding(jax.sharding.Mesh(jax.devices("cpu"), "x"), PartitionSpec())
        params, state, grads = jax.device_put((params, state, grads), replicated, may_alias=False)

    def run_step(params, state, grads):
        if form == "scan":
            return jax.lax.scan(lambda carry, _: (tx.step(grads, *carry[::-1]), None), (params, state), length=3)[0]
        return (tx.update if form == "update" else tx.step)(grads, state, params)

    compiled = jax.jit(run_step, donate_argnums=1 if form == "update" else (0, 1)).lower(params, state, grads).compile()
    assert re.findall(r'custom_call_target="(.*?)"', compiled.as_text()) == [TARGET]
    copied = re.findall(r"= \w+\[([\d,]*)\]\S* copy\(", compiled.as_text())
    assert set(copied) <= {""}, "only scalars may be copied"
    assert compiled.memory_analysis().temp_size_in_bytes < 2048
    before = get_addresses(state[-3:]), get_addresses(params.values())
    results, state = compiled(params, state, grads)
    assert get_addresses(state[-3:]) == before[0]
    assert (get_addresses(results.values()) == before[1]) == (form != "update")


@pytest.mark.parametrize("device_count", [1, 2])
def test_a_step_of_many_leaves_bypasses_the_fusion_pass_unless_it_is_partitioned(device_count):
    """That pass takes cubic time, and skips a call with a side effect."""
    tx, params = optimizer(0.25, rule="sgd"), [np.ones(2, "float32")] * 300
    replicated = NamedSharding(jax.sharding.Mesh(jax.devices("cpu")[:device_count], "x"), PartitionSpec())
    arguments = jax.device_put((params, tx.init(params), params), replicated)
    traced = jax.jit(tx.step).trace(*arguments)
    assert not traced.jaxpr.effects
    assert ("has_side_effect = true" in traced.lower().as_text()) == (device_count == 1)
    np.testing.assert_array_equal(traced.lower().compile()(*arguments)[0], 0.75)


def test_undonated_buffers_are_not_modified():
    tx, params = optimizer(0.01), make_tree(0)
    state = tx.init(params)
    jax.block_until_ready([tx.step(make_tree(1), state, params), run_steps(tx, params, make_trees(1), state)])
    assert_trees_close((params, state), (make_tree(0), tx.init(params)))


def test_a_gradient_may_alias_the_weights():
    tx = optimizer(0.01)
    step_with_decay = jax.jit(lambda params, state: tx.step(params, state, params), donate_argnums=(0, 1))
    assert_trees_close(
        step_with_decay(make_tree(0), tx.init(make_tree(0))), run_steps(tx, make_tree(0), [make_tree(0)])
    )


def test_one_executable_runs_on_many_threads_concurrently():
    tx, gradients = optimizer(0.01, rank=4), make_trees(3, shapes=LARGE_SHAPES) * 4

    def train_with_seed(seed):
        return jax.block_until_ready(run_steps(tx, make_tree(seed, shapes=LARGE_SHAPES), gradients))

    with ThreadPoolExecutor(4) as threads:
        assert_trees_close(list(threads.map(train_with_seed, range(4))), list(map(train_with_seed, range(4))))


def test_threads_exit_with_the_last_executable_that_uses_them():
    def get_worker_ids():
        gc.collect()
        return {task.name for task in Path("/proc/self/task").iterdir() if "nystep" in (task / "comm").read_text()}

    tx, params, before = optimizer(0.01, threads=3), make_tree(0, shapes=LARGE_SHAPES), get_worker_ids()
    arguments = params, tx.init(params), params
    executables = [jax.jit(lambda *args, n=n: tx.step(*args)[n]).lower(*arguments).compile() for n in range(2)]
    jax.block_until_ready([jax.block_until_ready(executable(*arguments)) for executable in executables])
    new_workers = get_worker_ids() - before
    assert len(new_workers) == 3
    jax.clear_caches()
    del executables[0]
    assert new_workers <= get_worker_ids() and executables[0](*arguments).count == 1
    del executables[0]
    jax.clear_caches()
    assert not new_workers & get_worker_ids()


SUBPROCESS_SCRIPT = """
import pickle, sys, jax, nystep.jax
from jax.experimental import serialize_executable
hits = []
jax.monitoring.register_event_listener(lambda event, **_: hits.append(event.endswith("/cache_hits")))
compiled, arguments = pickle.load(open(sys.argv[1], "rb"))
loaded = serialize_executable.deserialize_and_load(*compiled)(*arguments)
cached = jax.jit(nystep.jax.optimizer(0.01, rank=8).step)(*arguments)
pickle.dump((any(hits), jax.device_get([loaded, cached])), open(sys.argv[2], "wb"))
"""


def test_serialized_and_cached_executables_run_in_other_processes(tmp_path):
    from jax.experimental import serialize_executable

    tx = optimizer(0.01, rank=8)
    arguments = jax.device_get((make_tree(1), tx.init(make_tree(0)), make_tree(0)))
    compiled = serialize_executable.serialize(jax.jit(tx.step).lower(*arguments).compile())
    (tmp_path / "in").write_bytes(pickle.dumps((compiled, arguments)))
    cache = {"JAX_COMPILATION_CACHE_DIR": str(tmp_path / "cache"), "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    for was_cached in (False, True):
        environment = os.environ | cache | {"JAX_PLATFORMS": "cpu"}
        get_command_output(sys.executable, "-c", SUBPROCESS_SCRIPT, "in", "out", cwd=tmp_path, env=environment)
        hit, results = pickle.loads((tmp_path / "out").read_bytes())
        assert hit == was_cached
        assert_trees_close(results, [tx.step(*arguments)] * 2)


def test_an_exported_step_supports_the_cpu_and_cuda_without_a_branch():
    tx = optimizer(optax.constant_schedule(0.01), rank=8)
    arguments = make_tree(1), tx.init(make_tree(0)), make_tree(0)
    disabled_checks = [jax.export.DisabledSafetyCheck.custom_call(TARGET)]
    exported = jax.export.export(jax.jit(tx.step), platforms=["cpu", "cuda"], disabled_checks=disabled_checks)(
        *arguments
    )
    assert exported.mlir_module().count(f"@{TARGET}") == 1 and "stablehlo.case" not in exported.mlir_module()
    assert_trees_close(exported.call(*arguments), jax.jit(tx.step)(*arguments))


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
@pytest.mark.parametrize("is_current", [True, False])
def test_sharded_parameters_with_a_packed_state_get_the_same_step_and_stay_sharded(axis_type, is_current):
    specs = {"columns": PartitionSpec(None, "x"), "rows": PartitionSpec("x"), "whole": PartitionSpec()}
    tx, (params, *gradients) = (
        optimizer(0.01, rank=8, shard_state=False),
        make_trees(3, shapes=dict.fromkeys(specs, (40, 24))),
    )
    expected, mesh = (
        run_steps(tx, params, gradients),
        jax.make_mesh((2,), ("x",), (axis_type,), devices=jax.devices("cpu")[:2]),
    )
    shardings = {name: NamedSharding(mesh, spec) for name, spec in specs.items()}
    with jax.set_mesh(mesh) if is_current else contextlib.nullcontext():
        params, *gradients = (jax.device_put(tree, shardings) for tree in [params, *gradients])
        params, state = run_steps(tx, params, gradients)
    assert_trees_close((params, state), expected)
    assert state.f32.is_fully_replicated
    assert all(params[name].sharding.is_equivalent_to(shardings[name], 2) for name in specs)


@pytest.mark.parametrize("method", ["pmap", "shard_map"])
def test_data_parallel_replicas_take_the_step_of_the_mean_gradient(method):
    tx, params, halves = optimizer(0.01, rank=8), make_tree(0), stack_trees(make_trees(2))
    replicated, devices = PartitionSpec(), jax.devices("cpu")[:2]

    def step(grads, state, params):
        grads = jax.tree.map(lambda half, leaf: half.reshape(leaf.shape), grads, params)
        return tx.step(jax.lax.pmean(grads, "x"), state, params)

    if method == "pmap":
        parallel_step = jax.pmap(step, "x", in_axes=(0, None, None), out_axes=None, devices=devices)
    else:
        mesh = jax.make_mesh((2,), ("x",), (AxisType.Auto,), devices=devices)
        parallel_step = jax.jit(
            jax.shard_map(step, mesh=mesh, in_specs=(PartitionSpec("x"), replicated, replicated), out_specs=replicated)
        )
    mean = jax.tree.map(lambda per_device: per_device.mean(0), halves)
    assert_trees_close(parallel_step(halves, tx.init(params), params), run_steps(tx, params, [mean]))


def call_handler(target=TARGET, leaf=(), gradient=np.ones(4, "float32"), aliases=4, extra=(), mesh=None, **attributes):  # noqa: B008
    """Calls the handler directly, as a stale or edited module would."""
    state, weights = optimizer(0.01).init({"w": np.ones(4)}), jnp.ones(4)
    fields = {"name": "w", "shape": [4], "strides": [1], "batch_dims": 0, "row_dims": 0, "group": 0, "mode": "in_place"}
    spec = {
        "options": "",
        "groups": [],
        "mesh": mesh and {"sizes": mesh, "platform": "cpu"},
        "leaves": [fields | {"dtype": "float32", "grad_dtype": "float32"} | dict(leaf)],
    }
    hyperparameters, checks = (
        np.float64([0.25, 0.9, 0.99, 1e-8, 0, 1]).view("uint32"),
        np.uint32([state.fingerprint, 0]),
    )
    alias_pairs = dict([(2, 0), (3, 1), (4, 2), (6, 3)][:aliases])
    call = jax.ffi.ffi_call(target, [*state[-3:], weights], input_output_aliases=alias_pairs)
    attributes = attributes or {"spec": json.dumps(spec)}
    return np.asarray(call(hyperparameters, checks, *state[-3:], gradient, weights, *extra, **attributes)[-1])


@pytest.mark.parametrize(
    ("invalid_arguments", "pattern"),
    [
        ({"spec": "{"}, "spec is not one that this version"),
        ({"spec": np.int32(1)}, "no string attribute spec"),
        ({"leaf": {"strides": [2]}}, '"w" are not dense'),
        ({"leaf": {"shard": {"mesh_axes": [[], [1], []], "divides_state": True}}, "mesh": [2]}, "mesh axis 1 is"),
        ({"mesh": [2]}, "one of the operands has XLA type"),
        ({"gradient": np.ones(3, "float32")}, r'"w": one of the operands .* shape \[3\]'),
        ({"gradient": np.ones(4, "float16")}, '"w": one of the operands has XLA type 10'),
        ({"aliases": 3}, '"w": its operand and its result are not aliased'),
        ({"extra": [np.ones(1, "float32")]}, "too many operands"),
    ],
)
def test_the_handler_checks_a_call_against_its_spec(invalid_arguments, pattern):
    with pytest.raises((ValueError, jax.errors.JaxRuntimeError), match=pattern):
        call_handler(**invalid_arguments)
    np.testing.assert_allclose(call_handler(), 0.75)


def test_the_cuda_handler_rejects_a_call_without_a_stream():
    if jax.default_backend() == "gpu":
        pytest.skip("The CUDA plugin has registered the handler's state type, so the CPU rejects the call earlier")
    handler = jax.ffi.pycapsule(ctypes.CDLL(LIBRARY).nys_xla_cuda)
    jax.ffi.register_ffi_target("nystep_misplaced", {"instantiate": handler, "execute": handler})
    with pytest.raises(jax.errors.JaxRuntimeError, match="XLA could not get the stream"):
        call_handler("nystep_misplaced")


@pytest.fixture
def gpu():
    if jax.default_backend() != "gpu":
        pytest.skip("JAX has no CUDA device")
    return jax.devices()[-1]


@each_rule
@pytest.mark.parametrize("run", [run_steps, run_updates])
def test_cuda_agrees_with_the_cpu(gpu, rule, run):
    tx = optimizer(
        optax.linear_schedule(0.01, 0, 9), rule=rule, rank=8, refresh_every=3, refresh_first=2, clip_norm=9, tf32=False
    )
    params, *gradients = make_trees(8, shapes={"bias": (24,), "square": (24, 24)})
    gradients[4]["bias"] *= np.nan
    expected, _ = run(tx, params, gradients)
    params, state = run(tx, *jax.device_put((params, gradients), gpu))
    assert state.f32.devices() == {gpu} and state[:3] == (7, 1, 0)
    assert_trees_close(params, expected, 1e-3)


def test_cuda_skips_the_step_of_a_mismatched_state(gpu):
    tx, params = optimizer(0.01), jax.device_put(make_tree(0), gpu)
    after, state = tx.step(params, tx.init(params)._replace(fingerprint=np.uint32(0)), params)
    assert_trees_close(after, params)
    assert state.skipped == 1


def test_cuda_takes_the_workspace_from_xlas_allocator(gpu):
    """cuBLAS's 32 MiB workspace is much larger than any array of this step."""
    tx, params = optimizer(0.01, rule="muon"), jax.device_put(make_tree(0, shapes={"square": (256, 256)}), gpu)
    _, state = jax.block_until_ready(tx.step(params, tx.init(params), params))
    stats = gpu.memory_stats()
    assert state.skipped == 0 and stats["peak_bytes_in_use"] - stats["bytes_in_use"] >= 32 << 20


def test_cuda_counts_the_skips_of_each_member_of_a_vmap(gpu):
    tx, params = optimizer(0.01, rule="adamw"), make_tree(0, shapes={"bias": (4,)})
    step = jax.jit(jax.vmap(tx.step, in_axes=(0, 0, None)))
    members = stack_trees([{"bias": params["bias"] * np.nan}] * 120), stack_trees([tx.init(params)] * 120)
    gradients, states, params = jax.device_put((*members, params), gpu)
    for expected in (1, 2):
        _, states = step(gradients, states, params)
        assert states.streak.tolist() == [expected] * 120
