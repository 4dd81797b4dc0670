"""The parameter shapes that the step benchmark runs on."""

import random
from collections.abc import Callable

Shapes = list[tuple[int, ...]]


def get_gpt2_block_shapes() -> Shapes:
    width = 768
    matrices = [(3 * width, width), (width, width), (4 * width, width), (width, 4 * width)]
    return [*matrices, *[(rows,) for rows, _ in matrices], *[(width,)] * 4]


def get_gpt2_shapes() -> Shapes:
    return [(50257, 768), (1024, 768), *get_gpt2_block_shapes() * 12, (768,), (768,)]


def get_llama_block_shapes(width: int, hidden_width: int, key_width: int) -> Shapes:
    attention = [(width, width), (key_width, width), (key_width, width), (width, width)]
    return [*attention, (hidden_width, width), (hidden_width, width), (width, hidden_width), (width,), (width,)]


def get_llama_shapes(width: int, hidden_width: int, layer_count: int) -> Shapes:
    blocks = get_llama_block_shapes(width, hidden_width, width) * layer_count
    return [(32000, width), *blocks, (width,), (32000, width)]


def get_resnet50_shapes() -> Shapes:
    kernels, input_channels = [(64, 3, 7, 7)], 64
    for width, block_count in [(64, 3), (128, 4), (256, 6), (512, 3)]:
        kernels.append((4 * width, input_channels, 1, 1))
        for _ in range(block_count):
            kernels += [(width, input_channels, 1, 1), (width, width, 3, 3), (4 * width, width, 1, 1)]
            input_channels = 4 * width
    return [*kernels, *[(kernel[0],) for kernel in kernels] * 2, (1000, 2048), (1000,)]


def get_small_shapes() -> Shapes:
    """Half are vectors, and half matrices with dimensions from 8 to 128."""
    rng = random.Random(0)
    return [tuple(rng.randint(8, 128) for _ in range(1 + index % 2)) for index in range(2000)]


def get_odd_shapes() -> Shapes:
    return [(1237, 3001), (4099, 509), (997, 991), (10007, 131), (67, 20011), (2203, 2207), (100003,)] * 3


WORKLOADS: dict[str, Callable[[], Shapes]] = {
    "gpt2": get_gpt2_shapes,
    "llama": lambda: get_llama_shapes(768, 2048, 12),
    "resnet50": get_resnet50_shapes,
    "8192": lambda: [(8192, 8192)],
    "small": get_small_shapes,
    "odd": get_odd_shapes,
    "block": get_gpt2_block_shapes,
    "irregular": lambda: [(12001, 904), (4842, 904), (904, 3617)],
    "lora": lambda: [(16, 4096), (4096, 16)] * 64,
    "experts": lambda: [(8, 1408, 512), (8, 512, 704)] * 3,
    "embedding": lambda: [(100000, 256)],
}
"""A shape with three axes is a stack of matrices, and one with four a convolution's kernel."""
ACTIVE_ROW_FRACTIONS = {"embedding": 0.01}
"""The rows that have a gradient in one step, where that is not all of them."""
GPU_WORKLOADS = {"llama-1b": lambda: get_llama_shapes(2048, 5632, 17), **WORKLOADS}
