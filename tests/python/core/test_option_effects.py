"""Which options change the result of which rule, as docs/options.md lists them."""

from typing import Any

import numpy as np
import pytest
from numpy.typing import NDArray

import nystep

RULES = {"clean", "clean-core", "adamw", "sgd", "muon", "soap", "stiefel", "clean-polar"}
CLEAN_RULES = {"clean", "clean-core"}
# Each option with a value other than its default, and the rules under which that changes a matrix's steps.
EFFECTS: dict[str, tuple[Any, set[str]]] = {
    "lr_scale": (0.5, RULES),
    "beta1": (0.5, RULES),
    "beta2": (0.5, RULES - {"sgd", "muon"}),
    "eps": (100.0, RULES - {"sgd"}),
    "weight_decay": (0.5, RULES - {"stiefel"}),
    "rank": (2, CLEAN_RULES | {"clean-polar"}),
    "refresh_every": (2, CLEAN_RULES | {"soap", "stiefel"}),
    "refresh_first": (0, {"clean"}),
    "mu": (0.99, CLEAN_RULES),
    "rho": (1.0, CLEAN_RULES),
    "transport": (False, CLEAN_RULES),
    "boost": (False, {"clean"}),
    "tables": (False, {"clean"}),
    "ns_steps": (3, {"muon", "clean-polar"}),
    "momentum_bits": (8, {"muon", "clean-polar"}),
    "block_size": (8, {"clean-polar"}),
    "role": ("head", {"muon", "clean-polar"}),
    "max_side": (16, {"soap"}),
}


def run_training(decay_in_gradient: float = 0, **options: Any) -> NDArray[np.float64]:
    rng = np.random.default_rng(0)
    weights = np.linalg.qr(rng.standard_normal((24, 12)))[0]
    optimizer = nystep.Optimizer([weights], threads=1, **{"refresh_first": 4, "rank": 4} | options)
    for _ in range(12):
        gradient = (0.5 + rng.standard_normal(weights.shape)) * (rng.random((24, 1)) < 0.7)
        optimizer.step([gradient + decay_in_gradient * weights], 0.05)
    return weights


def test_every_option_of_a_group_is_listed() -> None:
    optimizer = nystep.Optimizer()
    # test_loaded_options.py covers those that other rules reject, and test_stacks.py covers `infer_stacks`.
    rejected = {"nesterov", "dampening", "embedding_lr_scale", "head_lr_scale", "vector_lr_scale"}
    assert set(optimizer.options(optimizer.add_group())) == {"rule", "infer_stacks", *rejected, *EFFECTS}


@pytest.mark.parametrize("name", EFFECTS)
def test_an_option_changes_the_steps_of_the_listed_rules_only(name: str) -> None:
    value, expected = EFFECTS[name]
    assert {
        rule for rule in RULES if (run_training(rule=rule, **{name: value}) != run_training(rule=rule)).any()
    } == expected


def test_weight_decay_under_stiefel_equals_the_gradient_of_its_penalty() -> None:
    actual = run_training(rule="stiefel", weight_decay=0.5)
    np.testing.assert_allclose(actual, run_training(decay_in_gradient=0.5, rule="stiefel"), rtol=0, atol=1e-10)
