"""The CPU time of a PyTorch step on an embedding table with a sparse gradient, on one thread."""

import statistics
import time
from collections.abc import Callable

import torch

import nystep.torch

WIDTH = 64
STEP_COUNT = 30


def measure_step(create_optimizer: Callable[..., torch.optim.Optimizer], row_count: int, token_count: int) -> float:
    """Returns the median in milliseconds. Every step has the same tokens, so that their state is already mapped."""
    table = torch.nn.Embedding(row_count, WIDTH, sparse=True)
    optimizer = create_optimizer(table.parameters())
    table(torch.randint(row_count, (token_count,))).sum().backward()
    times = []
    for _ in range(STEP_COUNT):
        start = time.process_time()
        optimizer.step()
        times.append(time.process_time() - start)
    return 1e3 * statistics.median(times)


def main() -> None:
    torch.set_num_threads(1)
    print("| Rows | Tokens | nystep | `SparseAdam` |")
    for row_count, token_count in [(10_000, 1000), (1_000_000, 1000), (1_000_000, 10_000)]:
        types = (nystep.torch.Optimizer, torch.optim.SparseAdam)
        times = (f"{measure_step(optimizer_type, row_count, token_count):.2f} ms" for optimizer_type in types)
        print(f"| {row_count:,} | {token_count:,} |", " | ".join(times), "|")


if __name__ == "__main__":
    main()
