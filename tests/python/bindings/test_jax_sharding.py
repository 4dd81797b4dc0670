"""Sharded parameters in JAX, against the same steps on one device and against optax's memory."""

import functools
import math
import re
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from jax import P
from jax.sharding import AxisType, Mesh, NamedSharding

from jax_meshes import (
    MIXED,
    Model,
    assert_changes_close,
    create_mesh,
    create_transformation,
    get_specs,
    make_model_trees,
    shard_tree,
)
from jax_sharding import compile_step, count_peak_bytes
from jax_support import assert_trees_close, run_steps, run_updates, stack_trees
from nystep.jax import TARGET, ShardedState, State, optimizer

ROWS: Model = {"hidden": ((32, 24), P("x")), "bias": ((24,), P("x"))}
EXPERTS: Model = {name: MIXED[name] for name in ("both", "experts", "bias")}
# No matrix rule can divide these axes, so the step moves the mesh axes to others.
INNER_AXES: Model = {"conv": ((3, 3, 8, 32), P(None, None, "x")), "codes": ((32, 24), P(None, "y"))}


def assert_same_shardings(actual: Any, expected: Any) -> None:
    for new, old in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert new.sharding.is_equivalent_to(old.sharding, old.ndim)


def count_local_bytes(tree: Any) -> int:
    return sum(leaf.addressable_shards[0].data.nbytes for leaf in jax.tree.leaves(tree))


@pytest.mark.parametrize(
    ("rule", "model", "sizes", "axis_type", "run"),
    [
        ("clean", {**MIXED, **INNER_AXES}, (4, 2), AxisType.Auto, run_steps),
        ("clean-core", ROWS, (2, 1), AxisType.Auto, run_updates),
        ("clean-polar", {"two_rows": MIXED["two_rows"], **EXPERTS}, (2, 2), AxisType.Explicit, run_updates),
        ("clean-polar", {"shared_blocks": ((40, 96), P("x", "y"))}, (2, 4), AxisType.Auto, run_steps),
        ("muon", EXPERTS, (2, 2), AxisType.Explicit, run_steps),
        # Rounding errors determine the eigenvectors of a singular covariance, so these matrices are square.
        (
            "soap",
            {"one": ((16, 16), P("x", "y")), "four": ((4, 16, 16), P("y", "x"))},
            (2, 2),
            AxisType.Auto,
            run_steps,
        ),
        ("adamw", {**EXPERTS, **INNER_AXES}, (4, 2), AxisType.Explicit, run_steps),
    ],
)
def test_a_sharded_run_matches_one_device(
    rule: str, model: Model, sizes: tuple[int, int], axis_type: AxisType, run: Any
) -> None:
    options = {"momentum_bits": 32, "block_size": 16} if rule == "clean-polar" else {}
    tx = create_transformation(rule=rule, **options) if "clean" in rule else optimizer(0.01, rule=rule, clip_norm=20)
    initial, *gradients = make_model_trees(model, 6)
    expected, expected_state = run(tx, initial, gradients)

    mesh = create_mesh(sizes, axis_type)
    params, *gradients = (shard_tree(tree, mesh, model) for tree in (initial, *gradients))
    initial_state = tx.init(params)
    actual, state = run(tx, params, gradients, initial_state)
    assert_changes_close(actual, expected, initial)
    assert_same_shardings((actual, state), (params, initial_state))
    assert_trees_close(tx.report(state, actual), tx.report(expected_state, expected), 1e-3)
    for replicated in state[:7]:
        assert len({np.asarray(shard.data).tobytes() for shard in replicated.addressable_shards}) == 1


def test_quantized_momentum_is_sharded_and_has_the_codes_of_one_device() -> None:
    model: Model = {"both": ((48, 64), P("x", "y")), **INNER_AXES}
    tx = create_transformation(rule="clean-polar")
    initial, gradients = make_model_trees(model, 2)
    params = shard_tree(initial, create_mesh((2, 2)), model)
    _, state = run_steps(tx, params, [shard_tree(gradients, create_mesh((2, 2)), model)])
    expected = tx.unpack(run_steps(tx, initial, [gradients])[1], initial)
    for name, arrays in tx.unpack(state, params).items():
        (key,) = (key for key in arrays if key.endswith("_codes"))
        assert np.mean(arrays[key] == expected[name][key]) > 0.98
        assert count_local_bytes(state.arrays[name][key]) * (4 if name == "both" else 2) == arrays[key].nbytes


@pytest.mark.parametrize("manual_axes", [{"x", "y"}, {"x"}], ids=["all", "some"])
def test_shard_map_steps_shards_that_param_specs_describes(manual_axes: set[str]) -> None:
    model = {**EXPERTS, **INNER_AXES} if "y" in manual_axes else {**ROWS, "both": MIXED["both"]}
    initial, *gradients = make_model_trees(model, 6)
    expected, _ = run_steps(create_transformation(), initial, gradients)

    mesh = create_mesh((2, 2))
    tx = create_transformation(param_specs=get_specs(model))
    params = shard_tree(initial, mesh, model)
    specs, state_specs = (
        jax.tree.map(
            lambda spec: P(*(tuple(manual_axes & set(jax.tree.leaves(names))) or None for names in spec)),
            (get_specs(model), tx.get_state_specs(params)),
        )
        if "y" not in manual_axes
        else (get_specs(model), tx.get_state_specs(params))
    )
    map_shards = functools.partial(jax.shard_map, mesh=mesh, axis_names=manual_axes)
    state = jax.jit(map_shards(tx.init, in_specs=(specs,), out_specs=state_specs))(params)
    step = jax.jit(map_shards(tx.step, in_specs=(specs, state_specs, specs), out_specs=(specs, state_specs)))
    for grads in gradients:
        params, state = step(shard_tree(grads, mesh, model), state, params)
    assert_changes_close(params, expected, initial)


@pytest.mark.parametrize(
    ("rule", "sizes", "axis_type", "spec"),
    [
        ("clean", (4, 2), AxisType.Auto, P("x", "y")),
        ("clean-polar", (8, 1), AxisType.Explicit, P("x")),
        ("clean-polar", (1, 2), AxisType.Auto, P(None, "y")),
        ("clean-polar", (2, 4), AxisType.Auto, P("x", "y")),
    ],
)
def test_a_step_gathers_no_weights_and_needs_less_memory_than_adamw(
    rule: str, sizes: tuple[int, int], axis_type: AxisType, spec: P
) -> None:
    sharding = NamedSharding(create_mesh(sizes, axis_type), spec)
    params = [jax.ShapeDtypeStruct((1024, 1024), np.float32, sharding=sharding)] * 12
    compiled = compile_step(optimizer(1e-3, rule=rule), params)
    shard_bytes = 12 * 4 * 1024**2 // math.prod(sizes)
    # AdamW holds at least its two moments beside the weights and the gradients.
    assert count_peak_bytes(compiled) < 4 * shard_bytes
    assert not re.search(r"all-gather|all-to-all|collective-permute", compiled.as_text())
    sum_lens = re.findall(r"= f\d+\[(\d+)\]\S* all-reduce", compiled.as_text())
    assert 0 < max(map(int, sum_lens)) < 1024**2


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
def test_a_jitted_init_shards_the_state(axis_type: AxisType) -> None:
    model: Model = {
        "both": ((256, 128), P("x", "y")),
        "experts": ((4, 64, 64), P(("x", "y"))),
        "bias": ((4096,), P("x")),
    }
    tx = create_transformation()
    initial, gradients = make_model_trees(model, 2)
    mesh = create_mesh((2, 2), axis_type)
    params = shard_tree(initial, mesh, model)
    with jax.set_mesh(mesh):
        state = jax.jit(tx.init)(params)
        assert jax.tree.structure(state) == jax.tree.structure(jax.eval_shape(tx.init, params))
        actual, new_state = run_steps(tx, params, [shard_tree(gradients, mesh, model)], state)
    assert_same_shardings(new_state, state)
    for name, arrays in state.arrays.items():
        total_bytes = sum(array.nbytes for array in arrays.values())
        assert count_local_bytes(arrays) <= total_bytes // (4 if name == "experts" else 2)
    assert_changes_close(actual, run_steps(tx, initial, [gradients])[0], initial)


def test_orbax_restores_the_state_on_another_mesh_and_on_one_device(tmp_path: Path) -> None:
    model: Model = {"layer/kernel": MIXED["both"], "experts": MIXED["experts"], "bias": MIXED["bias"]}
    tx = create_transformation(shard_state=True)
    initial, *gradients = make_model_trees(model, 6)
    expected, _ = run_steps(create_transformation(), initial, gradients)

    mesh = create_mesh((2, 2))
    saved = run_steps(tx, shard_tree(initial, mesh, model), [shard_tree(tree, mesh, model) for tree in gradients[:2]])
    other_model: Model = {name: (shape, P(*[None] * (len(shape) - 1), "x")) for name, (shape, _) in model.items()}
    other_mesh = create_mesh((8, 1), AxisType.Explicit)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "run", saved)
        checkpointer.wait_until_finished()
        for place in (lambda tree: shard_tree(tree, other_mesh, other_model), lambda tree: tree):
            params, state = checkpointer.restore(tmp_path / "run", (place(initial), tx.init(place(initial))))
            actual, _ = run_steps(tx, params, list(map(place, gradients[2:])), state)
            assert_changes_close(actual, expected, initial)


def test_a_nan_in_one_shard_skips_the_step_on_every_device() -> None:
    tx = create_transformation()
    initial, gradients = make_model_trees(ROWS, 2)
    mesh = create_mesh((4, 1))
    params = shard_tree(initial, mesh, ROWS)
    params, state = run_updates(tx, params, [shard_tree(gradients, mesh, ROWS)])
    nonfinite = shard_tree(gradients | {"hidden": gradients["hidden"].at[-1, 0].set(np.nan)}, mesh, ROWS)
    after, skipped_state = run_updates(tx, params, [nonfinite], state)
    assert_trees_close((after, skipped_state.arrays), (params, state.arrays))
    report = tx.report(skipped_state, params)
    assert (report.steps_applied, report.steps_skipped, report.skipped_leaf) == (1, 1, "hidden")
    assert_trees_close(report.params, tx.report(state, params).params)

    arrays = tx.unpack(state, params)
    corrupt = tx.pack(arrays, params)
    momentum = corrupt.arrays["hidden"]["row_momentum"]
    corrupt.arrays["hidden"]["row_momentum"] = jax.device_put(momentum.at[0, 0].set(np.inf), momentum.sharding)
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="is not finite"):
        jax.block_until_ready(run_updates(tx, params, [shard_tree(gradients, mesh, ROWS)], corrupt))


def test_a_sharded_step_works_eagerly_under_vmap_and_when_exported() -> None:
    tx = create_transformation(param_specs=get_specs(ROWS))
    initial, *gradients = make_model_trees(ROWS, 3)
    gradients = [tree | {"bias": None} for tree in gradients]
    expected = [run_steps(create_transformation(), initial, [tree])[0] for tree in gradients]
    params = shard_tree(initial, create_mesh((2, 1)), ROWS)
    state = tx.init(params)
    assert_changes_close(tx.step(gradients[0], state, params)[0], expected[0], initial)

    step_each = jax.jit(jax.vmap(tx.step, in_axes=(0, None, None)))
    arguments = stack_trees(gradients), state, params
    exported = jax.export.export(step_each, disabled_checks=[jax.export.DisabledSafetyCheck.custom_call(TARGET)])
    actual, _ = jax.jit(exported(*arguments).call)(*arguments)
    assert_changes_close(jax.tree.map(lambda leaf: leaf[1], actual), expected[1], initial)


def test_replicated_parameters_keep_the_packed_state() -> None:
    tx = create_transformation()
    (initial,) = make_model_trees(ROWS, 1)
    mesh = create_mesh((2, 1))
    assert isinstance(tx.init(jax.device_put(initial, NamedSharding(mesh, P()))), State)
    assert isinstance(tx.init(shard_tree(initial, mesh, ROWS)), ShardedState)
    assert isinstance(create_transformation(shard_state=False).init(shard_tree(initial, mesh, ROWS)), State)


def trace_under_shard_map(
    tx: Any, mesh: Mesh, state: Any, state_specs: Any, model: Model, grad_specs: Any = None
) -> None:
    specs = get_specs(model)
    (params,) = make_model_trees(model, 1)
    step = jax.shard_map(
        tx.step, mesh=mesh, in_specs=(grad_specs or specs, state_specs, specs), out_specs=(specs, state_specs)
    )
    gradients = jax.tree.map(lambda leaf: jnp.concatenate([leaf, leaf]), params) if grad_specs else params
    jax.eval_shape(step, gradients, state, params)


def test_invalid_shardings_are_rejected() -> None:
    mesh = create_mesh((2, 2))
    (initial,) = make_model_trees(ROWS, 1)
    params = shard_tree(initial, mesh, ROWS)
    tx = create_transformation(param_specs=get_specs(ROWS))
    state, state_specs = tx.init(params), tx.get_state_specs(params)
    with pytest.raises(ValueError, match="shards need param_specs"):
        trace_under_shard_map(create_transformation(), mesh, state, state_specs, ROWS)
    with pytest.raises(
        ValueError, match=r"left_basis of 'hidden' is float32\[32, 4\], not float32\[16, 4\]|exp_avg|of 'bias'"
    ):
        trace_under_shard_map(tx, mesh, state, P(), ROWS)
    with pytest.raises(TypeError, match="needs a ShardedState"):
        trace_under_shard_map(tx, mesh, create_transformation().init(initial), P(), ROWS)
    with pytest.raises(ValueError, match="'bias' or its gradient varies over mesh axis 'y'"):
        trace_under_shard_map(tx, mesh, state, state_specs, ROWS, P(("y", "x")))
    with pytest.raises(ValueError, match="the mesh has no axis 'z'"):
        create_transformation(param_specs=P("z")).init(params)
    with pytest.raises(ValueError, match=r"'bias' has P\('x', 'y'\), but its shape is \(24,\)"):
        create_transformation(param_specs=P("x", "y")).init(params)
    with pytest.raises(ValueError, match="param_specs does not have the structure"):
        create_transformation(param_specs={"hidden": P()}).init(params)
    with pytest.raises(TypeError, match="must hold PartitionSpecs"):
        create_transformation(param_specs={"hidden": "x"})
    with pytest.raises(ValueError, match="get_state_specs needs a mesh"):
        tx.get_state_specs(initial)
