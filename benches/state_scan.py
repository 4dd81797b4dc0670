"""Times a step on caller-owned state with and without its scan. Run it with `scripts/bench state_scan`."""

import statistics
import time

import torch

from capi import Optimizer, lib
from workloads import get_gpt2_block_shapes

BLOCK_COUNT = 4
ROUND_COUNT = 40


def main() -> None:
    shapes = get_gpt2_block_shapes() * BLOCK_COUNT
    for rule in ("clean", "adamw"):
        optimizer = Optimizer([torch.randn(shape) for shape in shapes], rule=rule, state="host", threads=1)
        state = [array for index in range(len(shapes)) for array in optimizer.get_state(index).values()]
        gradients = [torch.randn(shape) for shape in shapes]
        optimizer.step(gradients, 1e-3, state=state)
        steps = [
            optimizer.bind(gradients, 1e-3, state=state, refresh=lib.NYS_REFRESH_NEVER, state_unchanged=is_unchanged)
            for is_unchanged in (0, 1)
        ]
        seconds: list[list[float]] = [[], []]
        for _ in range(ROUND_COUNT):
            for step, samples in zip(steps, seconds, strict=True):
                start = time.process_time()
                step()
                samples.append(time.process_time() - start)
        scanned, unscanned = map(statistics.median, seconds)
        print(f"{rule}: {scanned * 1e3:.1f} ms with the scan, {unscanned * 1e3:.1f} ms without")


if __name__ == "__main__":
    main()
