"""Gradient generators and error metrics that the tests share."""

import contextlib
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import capi
from capi import Optimizer, ffi, lib, view_as_tensor

RULES = ["clean", "clean-core", "adamw", "sgd", "muon", "soap", "clean-polar"]
DTYPES = [torch.float32, torch.float64, torch.bfloat16, torch.float16]
each_rule = pytest.mark.parametrize("rule", RULES)
each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=lambda dtype: str(dtype)[6:])
each_irregular_kind = pytest.mark.parametrize(
    "kind",
    [
        "scale jumps",
        "huge entry",
        "one-hot",
        "rare rows",
        "new support",
        "constant, then changing",
        "long zero interval",
    ],
)


def make_decaying_gradients(shape, steps, dtype=torch.float32, decay=0.9, noise=0.01):
    """Full-rank gradients whose spectrum decays along fixed directions."""
    min_side = min(shape)
    left, right = (torch.linalg.qr(torch.randn(side, min_side)).Q * decay ** torch.arange(min_side) for side in shape)
    return [
        (left @ torch.randn(min_side, min_side) @ right.T + noise * torch.randn(shape)).to(dtype) for _ in range(steps)
    ]


def make_separated_gradients(order, steps, dtype=torch.float32, rank=None):
    """Square gradients with well separated singular values, so that eigenvectors are well determined."""
    left, right = (torch.linalg.qr(torch.randn(order, order)).Q[:, :rank] for _ in range(2))
    count = left.shape[1]
    spectrum = torch.linspace(1, 0.25, count).diag()
    cores = [
        spectrum * (1 if step == 0 else torch.randn(())) + (step > 0) * 0.05 * torch.randn(count, count)
        for step in range(steps)
    ]
    return [(left @ core @ right.T).to(dtype) for core in cores]


def make_irregular_gradients(kind):
    shape = (64, 48)

    def make_noise(count, scale=1.0):
        return [scale * torch.randn(shape) for _ in range(count)]

    top_left_mask = (torch.arange(64) < 32)[:, None] & (torch.arange(48) < 24)
    spike = torch.randn(shape).index_put((torch.tensor(3), torch.tensor(5)), torch.tensor(1e30))
    return {
        "scale jumps": lambda: (
            make_noise(25) + make_noise(25, 1e6) + make_noise(25) + make_noise(25, 1e-6) + make_noise(25)
        ),
        "huge entry": lambda: [*make_noise(25), spike, *make_noise(40)],
        "one-hot": lambda: [torch.eye(64 * 48)[torch.randint(64 * 48, ())].view(shape) for _ in range(40)],
        "rare rows": lambda: [
            g * (torch.rand(64, 1) < 1 / (1 + torch.arange(64.0)[:, None]) ** 1.5) for g in make_noise(300)
        ],
        "new support": lambda: (
            [g * top_left_mask for g in make_noise(45)] + [g * top_left_mask.flip(0, 1) for g in make_noise(45)]
        ),
        "constant, then changing": lambda: (
            make_noise(1) * 30 + [g * top_left_mask for g in make_noise(1) * 30] + make_noise(10)
        ),
        "long zero interval": lambda: make_noise(15) + make_noise(2000, 0.0) + make_noise(25),
    }[kind]()


def make_rule_inputs(rule, steps, dtype=torch.float32):
    """Returns gradients that give `rule` no nearly equal eigenvalues, and the options to use with them."""
    if rule == "soap":
        return make_separated_gradients(24, steps, dtype), {"rule": rule}
    if rule == "clean-core":
        return make_separated_gradients(24, steps, dtype), {"rule": rule, "rank": 8}
    # A rounding error can change a 4-bit code, which no tight tolerance would allow.
    options = {"momentum_bits": 32} if rule == "clean-polar" else {}
    return make_decaying_gradients((64, 48), steps, dtype), {"rule": rule, "rank": 8, **options}


def compute_relative_error(actual, expected):
    actual, expected = torch.as_tensor(actual).double(), torch.as_tensor(expected).double()
    return float((actual - expected).norm() / expected.norm().clamp_min(1e-300))


def compute_rms(tensor):
    return float(tensor.double().square().mean().sqrt())


def compute_update(optimizer, gradient, **fields):
    """Returns the update U of one step on a single parameter."""
    weights = optimizer.weights[0].zero_()
    optimizer.step([gradient], 1.0, **fields)
    assert optimizer.get_outcome() == (lib.NYS_OK, "")
    return -weights.double()


def compute_updates(gradients, weights=None, **options):
    optimizer = Optimizer(**options)
    weights = torch.zeros(gradients[0].shape, dtype=gradients[0].dtype) if weights is None else weights
    optimizer.add(weights, like=gradients[0])
    return [compute_update(optimizer, gradient) for gradient in gradients]


def compute_max_error(actual, expected):
    return max(compute_relative_error(a, b) for a, b in zip(actual, expected, strict=True))


def get_initial_bases(shape, dtype=torch.float32, **options):
    """Returns a parameter's initial random bases, in f64."""
    optimizer = Optimizer([torch.zeros(shape, dtype=dtype)], **options)
    optimizer.step([torch.zeros(shape, dtype=dtype)], 0.0, refresh=lib.NYS_REFRESH_NEVER)
    return {name: array.double().numpy() for name, array in optimizer.get_state().items() if name.endswith("_basis")}


def snapshot_optimizer(optimizer):
    """Copies all weights and state, except for the call count, which a skipped step increments."""
    states = [optimizer.get_state(index) for index in range(len(optimizer.weights))]
    arrays = [array[1] if name == "counts" else array for state in states for name, array in state.items()]
    return [*(weights.clone() for weights in optimizer.weights), *arrays]


def are_identical(actual, expected):
    return all(torch.equal(a, b) for a, b in zip(actual, expected, strict=True))


@contextlib.contextmanager
def assert_rejected(status, *fragments):
    with pytest.raises(capi.Error) as caught:
        yield
    assert caught.value.status == status, caught.value
    assert all(fragment in str(caught.value) for fragment in fragments), caught.value


def run_ranks(count, body):
    """Runs `body(rank, all_reduce)` for each rank. Returns the results, and the number of reductions."""
    barrier, parts, calls = threading.Barrier(count, timeout=60), [None] * count, []

    def run_rank(rank):
        @ffi.callback("nys_all_reduce", error=1)
        def all_reduce(_context, data, length, dtype, _stream):
            parts[rank] = view_as_tensor(data, length, dtype).clone()
            calls.extend([length] * (rank == 0))
            barrier.wait()
            view_as_tensor(data, length, dtype).copy_(sum(parts))
            barrier.wait()
            return 0

        return body(rank, all_reduce)

    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(run_rank, range(count))), len(calls)


def compute_shard_error(gradients, row_boundaries, **options):
    """Returns the relative error of the weights of row shards against those of the unsharded matrix."""
    shape, row_ranges = gradients[0].shape, list(itertools.pairwise(row_boundaries))

    def train(rows, all_reduce=ffi.NULL, **shard):
        optimizer = Optimizer(**options)
        optimizer.add(torch.zeros(shape)[rows], **shard)
        for gradient in gradients:
            optimizer.step([gradient[rows]], 1.0, all_reduce=all_reduce)
        return optimizer.weights[0]

    def train_shard(rank, all_reduce):
        return train(slice(*row_ranges[rank]), all_reduce, global_rows=shape[0], row_offset=row_ranges[rank][0])

    shards, _ = run_ranks(len(row_ranges), train_shard)
    return compute_relative_error(torch.cat(shards), train(slice(None)))


def releases_gil(step, report):
    """Returns whether `report` gets NYS_BUSY while another thread is in `step`, which requires a released GIL."""

    def is_busy(action):
        try:
            action()
        except capi.Error as error:
            assert error.status == lib.NYS_BUSY, error
            return True
        return False

    with ThreadPoolExecutor(1) as pool:
        for _ in range(50):
            step_future = pool.submit(is_busy, step)
            while not step_future.done():
                if is_busy(report):
                    return True
            step_future.result()
    return False
