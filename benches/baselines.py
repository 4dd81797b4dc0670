"""What the step benchmark times: nystep through its C API, the baselines, and the machine's limits."""

import itertools
import math
from typing import Any
from unittest import mock

import numpy as np
import pytorch_optimizer
import torch

import capi
from timing import REFRESH_PERIOD, Benchmark
from workloads import Shapes

LR = 1e-4
WEIGHT_DECAY = 0.1
DTYPES = {"f32": torch.float32, "f64": torch.float64, "bf16": torch.bfloat16, "f16": torch.float16}


def split_matrices(tensor: torch.Tensor) -> list[torch.Tensor]:
    """Returns views of the matrices that nystep optimizes, or a vector itself."""
    return list(tensor) if tensor.dim() == 3 else [tensor.flatten(1) if tensor.dim() > 3 else tensor]


class Model:
    """Weights and gradients, which benchmarks of one dtype share. The values do not affect the time."""

    def __init__(self, shapes: Shapes, active_row_fraction: float = 1.0) -> None:
        self.shapes = shapes
        self.active_row_fraction = active_row_fraction
        self.weight_count = sum(math.prod(shape) for shape in shapes)
        self.matrix_shapes = [
            (matrix.shape[0], matrix.shape[1])
            for shape in shapes
            for matrix in split_matrices(torch.empty(shape, device="meta"))
            if matrix.dim() == 2
        ]
        self._tensors: dict[tuple[str, str], list[torch.Tensor]] = {}

    def get_tensors(self, role: str, dtype: str = "f32") -> list[torch.Tensor]:
        if (role, dtype) not in self._tensors:
            self._tensors[role, dtype] = [(0.02 * torch.randn(shape)).to(DTYPES[dtype]) for shape in self.shapes]
        return self._tensors[role, dtype]

    def create_batches(self, dtype: str) -> list[list[torch.Tensor]]:
        """Returns the gradients of successive steps. They differ only if some rows are inactive."""
        grads = self.get_tensors("grads", dtype)
        if self.active_row_fraction == 1:
            return [grads]
        return [[grad * (torch.rand(len(grad), 1) < self.active_row_fraction) for grad in grads] for _ in range(2)]

    def create_parameters(self, flatten: bool = False) -> list[torch.nn.Parameter]:
        """With `flatten`, kernels and stacks become the matrices that nystep optimizes."""
        weights, grads = (
            [part for tensor in self.get_tensors(role) for part in (split_matrices(tensor) if flatten else [tensor])]
            for role in ("weights", "baseline grads")
        )
        parameters = [torch.nn.Parameter(tensor) for tensor in weights]
        for parameter, grad in zip(parameters, grads, strict=True):
            parameter.grad = grad
        return parameters


def create_nystep(model: Model, dtype: str = "f32", **options: Any) -> Benchmark:
    """`dtype` may also be "master": f32 weights, bf16 gradients and a bf16 copy."""
    is_mixed_precision = dtype == "master"
    weights = model.get_tensors("weights", "f32" if is_mixed_precision else dtype)
    batches = model.create_batches("bf16" if is_mixed_precision else dtype)
    optimizer = capi.Optimizer(clip_norm=1, weight_decay=WEIGHT_DECAY, **options)
    copy_dtype = capi.lib.NYS_BF16 if is_mixed_precision else 0
    for tensor, grad in zip(weights, batches[0], strict=True):
        optimizer.add(tensor, like=grad, copy_dtype=copy_dtype, batch_dims=int(tensor.dim() == 3))
    copies = model.get_tensors("weights", "bf16") if is_mixed_precision else capi.ffi.NULL
    steps = itertools.cycle([optimizer.bind(grads, LR, copies=copies) for grads in batches])
    has_refresh = options["rule"] in ("clean", "clean-core", "soap")
    return Benchmark(
        lambda: next(steps)(),
        options.get("refresh_every", REFRESH_PERIOD) if has_refresh else 1 if options["rule"] == "muon" else 3,
        optimizer.get_summary().state_bytes,
    )


def create_clipped_torch(model: Model, rule: str) -> Benchmark:
    """`clip_grad_norm_`, and then PyTorch's fused AdamW or SGD."""
    parameters = model.create_parameters()
    if rule == "sgd":
        optimizer: torch.optim.Optimizer = torch.optim.SGD(parameters, LR, 0.9, weight_decay=WEIGHT_DECAY, fused=True)
    else:
        optimizer = torch.optim.AdamW(parameters, LR, weight_decay=WEIGHT_DECAY, fused=True)

    def step() -> None:
        torch.nn.utils.clip_grad_norm_(parameters, 1.0, foreach=True)
        optimizer.step()

    return Benchmark(step, 3, (4 if rule == "sgd" else 8) * model.weight_count)


def create_low_rank(model: Model, name: str, rank: int) -> Benchmark:
    """GaLore or APOLLO. The timed steps neither clip nor refresh the projections, which favours them."""
    parameters = model.create_parameters(flatten=True)
    projection_options = {"rank": rank, "update_proj_gap": 10**9, "scale": 1.0, "projection_type": "std"}
    groups: list[dict[str, Any]] = [
        {"params": [p for p in parameters if p.dim() == 2], **projection_options},
        {"params": [p for p in parameters if p.dim() < 2]},
    ]
    optimizer = getattr(pytorch_optimizer, name)(
        [group for group in groups if group["params"]], LR, weight_decay=WEIGHT_DECAY
    )

    def create_random_bases(matrix: torch.Tensor, **_: object) -> tuple[torch.Tensor, ...]:
        left, right = (torch.linalg.qr(torch.randn(size, min(rank, *matrix.shape))).Q for size in matrix.shape)
        return left.contiguous(), torch.ones(left.shape[1]), right.T.contiguous()

    # The first step's exact SVD takes minutes on a large matrix, and is not timed. Any bases give the same time.
    with mock.patch("torch.linalg.svd", create_random_bases):
        optimizer.step()
    return Benchmark(optimizer.step, 2)


def create_torch_muon(model: Model, dtype: str) -> Benchmark:
    """It multiplies in bf16, which only some processors do quickly, so it is also run in f32."""
    optimizer = torch.optim.Muon(
        [p for p in model.create_parameters(flatten=True) if p.dim() == 2], LR, adjust_lr_fn="match_rms_adamw"
    )

    def step() -> None:
        with mock.patch("torch.bfloat16", DTYPES[dtype]):
            optimizer.step()

    return Benchmark(step, 1)


def create_soap(model: Model) -> Benchmark:
    return Benchmark(
        pytorch_optimizer.SOAP(model.create_parameters(flatten=True), LR, precondition_frequency=REFRESH_PERIOD).step,
        REFRESH_PERIOD,
    )


MATMUL_ORDER = 3072
MATMUL_FLOPS = 2 * MATMUL_ORDER**3
STREAM_BYTES = 12 * 2**26


def create_matmul(library: str) -> Benchmark:
    factor, product = torch.randn(MATMUL_ORDER, MATMUL_ORDER), torch.empty(MATMUL_ORDER, MATMUL_ORDER)
    if library == "numpy":
        return Benchmark(lambda: np.matmul(factor.numpy(), factor.numpy(), out=product.numpy()), 2)
    return Benchmark(lambda: torch.mm(factor, factor, out=product), 1)


def create_stream() -> Benchmark:
    """Two reads and a write for each of 2²⁶ elements."""
    target, source = torch.ones(2**26), torch.ones(2**26)
    return Benchmark(lambda: target.add_(source), 3)


def count_flops(model: Model, rule: str, rank: int = 32) -> float:
    """Floating-point operations in one step's large matrix products. A symmetric product counts as half."""
    total = 0.0
    for m, n in model.matrix_shapes:
        min_dimension = min(m, n)
        if rule == "clean":
            total += (8 + 4 / REFRESH_PERIOD) * rank * m * n
        elif rule == "clean-core":
            total += (4 + 8 / REFRESH_PERIOD) * rank * m * n
        elif rule == "muon":
            # Passes over the full matrix, and products of order min(m, n): see src/rules/muon.rs.
            passes, products = (2, 14) if 2 * max(m, n) >= 3 * min_dimension else (5, 5)
            total += 3 * passes * min_dimension * m * n + products * min_dimension**3
        elif rule == "soap":
            total += (5 + 4 / REFRESH_PERIOD) * m * n * (m + n) + (2 + 8 / 3) / REFRESH_PERIOD * (m**3 + n**3)
    return total
