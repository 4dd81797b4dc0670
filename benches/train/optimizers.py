"""The optimizers, each behind one call that clips the gradients and steps."""

import functools
import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

import nystep.torch

from .jobs import Task

Settings = dict[str, Any]
"""`lr`, `weight_decay`, and any of nystep's options. The baselines take `beta1`, `beta2` and `rank`, and AdamW
`ends_lr_scale`. On a Llama, AdamW and Muon also take `ROLE_RATES`."""

ROLE_RATES = ("embedding_lr", "head_lr", "vector_lr")

TITLES = {
    "adamw": "AdamW",
    "clean": "`clean`",
    "clean-polar": "`clean-polar`",
    "muon": "Muon",
    "soap": "SOAP",
    "galore": "GaLore",
    "apollo": "APOLLO",
    "clean-core": "`clean-core`",
}
RULES = ("clean", "clean-polar", "clean-core", "muon", "soap")
"""The optimizers that nystep implements."""


@dataclass
class Stepper:
    optimizer: torch.optim.Optimizer
    step: Callable[[], object]

    def count_state_bytes(self) -> int:
        def count_bytes(value: object) -> int:
            value = getattr(value, "ortho_matrix", value)  # GaLore's and APOLLO's projectors
            if isinstance(value, dict):
                value = list(value.values())
            if isinstance(value, list | tuple):
                return sum(map(count_bytes, value))
            return value.nbytes if isinstance(value, torch.Tensor) else 0

        return count_bytes(self.optimizer.state)


def create_param_groups(task: Task, hidden_options: Settings, boundary_options: Settings) -> list[dict[str, Any]]:
    """Hidden matrices take `hidden_options`. Boundary modules and vectors take `boundary_options`.

    Vectors do not decay.
    """
    boundary_weights = {weights for module in task.boundary_modules for weights in module.parameters()}
    groups: list[dict[str, Any]] = [
        {"params": [], **hidden_options},
        {"params": [], **boundary_options},
        {"params": [], **boundary_options, "weight_decay": 0.0},
    ]
    for weights in filter(lambda weights: weights.requires_grad, task.model.parameters()):
        groups[2 if weights.dim() < 2 else int(weights in boundary_weights)]["params"].append(weights)
    return [group for group in groups if group["params"]]


def assign_role_rates(groups: list[dict[str, Any]], settings: Settings) -> list[dict[str, Any]]:
    """Splits a Llama's boundary group into the embedding and the head, if `settings` has their rates."""
    if "embedding_lr" not in settings:
        return groups
    hidden, boundary, vectors = groups
    embedding, head = (boundary | {"params": [weights]} for weights in boundary["params"])
    roles = zip([embedding, head, vectors], ROLE_RATES, strict=True)
    return [hidden, *(group | {"lr": settings[name]} for group, name in roles)]


def create_stepper(name: str, task: Task, settings: Settings, clip_norm: float) -> Stepper:
    if name in RULES:
        # Muon's authors use AdamW for the boundary modules, and `clean-core` is treated as GaLore is.
        boundary_options = {"rule": "adamw", "beta1": 0.9, "beta2": 0.99} if name in ("muon", "clean-core") else {}
        groups = assign_role_rates(create_param_groups(task, {}, boundary_options), settings)
        if name == "clean-polar":
            # It infers the roles from the names.
            names = {weights: key for key, weights in task.model.named_parameters()}
            groups = [
                group | {"params": [(names[weights], weights) for weights in group["params"]]} for group in groups
            ]
        options = {key: value for key, value in settings.items() if key not in ROLE_RATES}
        nystep_optimizer = nystep.torch.Optimizer(groups, rule=name, clip_norm=clip_norm, **options)
        return Stepper(nystep_optimizer, lambda: nystep_optimizer.step())

    common_options = {"lr": settings["lr"], "weight_decay": settings["weight_decay"]}
    common_options["betas"] = settings["beta1"], settings["beta2"]
    flattened_kernels: list[tuple[nn.Parameter, nn.Parameter]] = []
    if name == "adamw":
        scaled_lr = {"lr": settings["lr"] * settings.get("ends_lr_scale", 1)}
        optimizer: torch.optim.Optimizer = torch.optim.AdamW(
            assign_role_rates(create_param_groups(task, {}, scaled_lr), settings), fused=True, **common_options
        )
    else:
        import apollo_torch  # slow to import, and only this benchmark installs it

        # The refresh period and the scales are their papers'.
        projection_options = {"rank": settings["rank"], "update_proj_gap": 200, "proj_type": "std", "scale": 0.25}
        if name == "apollo":
            projection_options |= {"scale": 1.0, "proj": "random", "scale_type": "channel"}
        groups = create_param_groups(task, projection_options, {})
        # They project only matrices, so each kernel is passed as one.
        flattened_kernels = [(kernel, nn.Parameter(kernel.detach().flatten(1))) for kernel in groups[0]["params"]]
        groups[0]["params"] = [matrix for _, matrix in flattened_kernels]
        optimizer_class = apollo_torch.GaLoreAdamW if name == "galore" else apollo_torch.APOLLOAdamW
        optimizer = optimizer_class(groups, eps=1e-8, no_deprecation_warning=True, **common_options)
    parameters = list(task.model.parameters())

    def step() -> None:
        if clip_norm:
            nn.utils.clip_grad_norm_(parameters, clip_norm, foreach=True)
        for kernel, matrix in flattened_kernels:
            matrix.grad = None if kernel.grad is None else kernel.grad.flatten(1)
        optimizer.step()

    return Stepper(optimizer, step)


@functools.cache
def compute_fingerprint(name: str) -> str:
    """Changes when CLEAN or its defaults do, so that a resumed benchmark repeats its runs."""
    if not name.startswith("clean"):
        return ""
    generator = torch.Generator().manual_seed(0)
    weights = [nn.Parameter(torch.zeros(shape, dtype=torch.float64)) for shape in [(24, 24), (80, 80), (120, 40)]]
    optimizer = nystep.torch.Optimizer(weights, rule=name, lr=1.0, threads=1)
    mean_gradients = [torch.randn(w.shape, generator=generator, dtype=w.dtype) for w in weights]
    for _ in range(72):
        for w, mean in zip(weights, mean_gradients, strict=True):
            w.grad = (mean + 0.3 * torch.randn(w.shape, generator=generator, dtype=w.dtype)).cumsum(0) ** 3
            if len(w) == 120:  # an embedding table
                w.grad *= torch.rand(120, 1, generator=generator) < 0.7
        optimizer.step()
    return hashlib.sha256(" ".join(f"{w.detach().norm():.3e}" for w in weights).encode()).hexdigest()[:8]
