"""Counts what row shards send through the all-reduce callback. Run it with `scripts/bench traffic`.

One process simulates one rank, with a callback that only counts: the bytes that a rank sends depend on the shapes and
the options, and not on the values or on the rank count. Collectives are counted for one batch on 512 ranks; on fewer,
`clean-polar` makes fewer. For the large models it steps one layer, and the embeddings, and multiplies. The times are
estimates from those counts and from the constants below.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from capi import DTYPES, Optimizer, ffi, view_as_tensor
from timing import REFRESH_PERIOD
from workloads import Shapes, get_gpt2_shapes, get_llama_block_shapes, get_llama_shapes


@dataclass
class Link:
    bytes_per_second: float
    hop_seconds: float


# NVLink connects the 8 GPUs of a node, and InfiniBand connects the nodes.
NVLINK = Link(300e9, 2e-6)
INFINIBAND = Link(40e9, 5e-6)


class PerStep(NamedTuple):
    """A quantity in an ordinary step and in a refresh step."""

    ordinary: int
    refresh: int

    @property
    def mean(self) -> float:
        return ((REFRESH_PERIOD - 1) * self.ordinary + self.refresh) / REFRESH_PERIOD


@dataclass
class Traffic:
    weight_count: int
    collective_count: PerStep
    byte_count: PerStep

    def add_layers(self, layer: "Traffic", layer_count: int) -> "Traffic":
        """All parameters share each collective, so the collective count does not grow with `layer_count`."""
        return Traffic(
            self.weight_count + layer_count * layer.weight_count,
            max(self.collective_count, layer.collective_count),
            PerStep(
                self.byte_count.ordinary + layer_count * layer.byte_count.ordinary,
                self.byte_count.refresh + layer_count * layer.byte_count.refresh,
            ),
        )


def create_sharded_optimizer(
    shapes: Shapes, rank_count: int, device: str, has_state_ranges: bool = True, **options: Any
) -> Optimizer:
    """Registers the first rank's rows of each shape, and its range of the column-side state."""
    optimizer = Optimizer((), clip_norm=1, **options)
    for row_count, *other_dimensions in shapes:
        shard = torch.empty(-(-row_count // rank_count), *other_dimensions, device=device)
        state_range = {"column_state_range": (0, -(-math.prod(other_dimensions) // rank_count))}
        rows = {"global_rows": row_count, "row_shard_len": len(shard)}
        optimizer.add(shard, "", None, **rows, **(state_range if has_state_ranges else {}))
    return optimizer


def get_summary(shapes: Shapes, rank_count: int, rule: str) -> Any:
    return create_sharded_optimizer(shapes, rank_count, "meta", rule=rule, threads=1).get_summary()


def format_memory(summary: Any) -> str:
    megabytes = f"state {summary.state_bytes / 1e6:.1f} MB + scratch {summary.scratch_bytes / 1e6:.1f}"
    return f"{megabytes} in {summary.shard_batch_count} batches"


def measure_traffic(shapes: Shapes, **options: Any) -> Traffic:
    optimizer = create_sharded_optimizer(shapes, 512, "cpu", shard_batches=1, **options)
    message_sizes: list[int] = []

    def all_reduce(_context: Any, data: Any, length: int, dtype: int, _stream: Any) -> int:
        if not message_sizes:
            # A step's first sums end with the actual and the expected coverage, to which the other ranks would add.
            sums = view_as_tensor(data, length, dtype)
            sums[-2] = sums[-1]
        message_sizes.append(length * DTYPES[dtype].itemsize)
        return 0

    grads = [torch.randn_like(weights.zero_()) for weights in optimizer.weights]
    step = optimizer.bind(grads, 1e-3, all_reduce=ffi.callback("nys_all_reduce", all_reduce))
    counts = []
    # With a period of 10, the 9th step is ordinary and the 10th or the 11th refreshes.
    for _ in range(REFRESH_PERIOD + 1):
        message_sizes.clear()
        step()
        assert optimizer.get_outcome()[0] == 0
        counts.append((len(message_sizes), sum(message_sizes)))
    ordinary, refresh = counts[REFRESH_PERIOD - 2], max(counts[REFRESH_PERIOD - 1 :])
    return Traffic(sum(map(math.prod, shapes)), PerStep(ordinary[0], refresh[0]), PerStep(ordinary[1], refresh[1]))


def estimate_seconds(collective_count: float, byte_count: float, rank_count: int, pass_count: int) -> float:
    """`pass_count` is 2 for an all-reduce, and 1 for an all-gather or a reduce-scatter."""
    link = NVLINK if rank_count <= 8 else INFINIBAND
    latency = collective_count * (rank_count.bit_length() - 1) * link.hop_seconds
    return pass_count * (latency + byte_count * (rank_count - 1) / rank_count / link.bytes_per_second)


def print_traffic(name: str, traffic: Traffic) -> None:
    collective_count, byte_count = traffic.collective_count, traffic.byte_count
    print(
        f"{name:<38}{collective_count.ordinary:3} collectives, {collective_count.refresh:3} on a refresh;"
        f"{byte_count.ordinary / 1e6:11.6g} MB,{byte_count.refresh / 1e6:9.4g} on a refresh;"
        f" mean {byte_count.mean / traffic.weight_count:.3f} bytes per weight"
    )


def print_estimates(name: str, rule: str, layer: Shapes, layer_count: int, other_shapes: Shapes) -> None:
    traffic = measure_traffic(other_shapes, rule=rule).add_layers(measure_traffic(layer, rule=rule), layer_count)
    print_traffic(f"{name} ({traffic.weight_count / 1e9:.2f}e9), {rule}", traffic)
    for rank_count in (8, 64, 512):
        summary = get_summary(other_shapes + layer * layer_count, rank_count, rule)
        # The norm's collective belongs to no batch.
        collective_count = 1 + summary.shard_batch_count * (traffic.collective_count.mean - 1)
        step_seconds = estimate_seconds(collective_count, traffic.byte_count.mean, rank_count, 2)
        gather_seconds = estimate_seconds(0, 2 * traffic.weight_count, rank_count, 1)
        print(
            f"  {rank_count:3} GPUs: {format_memory(summary)},"
            f" AdamW's state {8 * traffic.weight_count / rank_count / 1e6:.1f};"
            f" estimated {step_seconds * 1e3:.1f} ms,"
            f" and {gather_seconds * 1e3:.0f} ms to gather the model once in bf16"
        )


def main() -> None:
    gpt2 = get_gpt2_shapes()
    for rule, rank in [("clean", 32), ("clean", 8), ("clean-core", 32), ("clean-polar", 32), ("adamw", 32)]:
        print_traffic(f"GPT-2, {rule}, rank {rank}", measure_traffic(gpt2, rule=rule, rank=rank))
    print_traffic("GPT-2, clean, rank 32, no state ranges", measure_traffic(gpt2, has_state_ranges=False))
    for rule in ("clean", "clean-polar", "muon", "adamw"):
        for rank_count in (2, 4, 8):
            print(f"GPT-2, {rule}, {rank_count} processes: {format_memory(get_summary(gpt2, rank_count, rule))}")
    models = [("7B", 32, 4096, 11008, 4096), ("70B", 80, 8192, 28672, 1024)]
    for name, layer_count, width, hidden_width, key_width in models:
        layer = get_llama_block_shapes(width, hidden_width, key_width)
        for rule in ("clean", "clean-polar"):
            print_estimates(name, rule, layer, layer_count, get_llama_shapes(width, hidden_width, layer_count=0))


if __name__ == "__main__":
    main()
