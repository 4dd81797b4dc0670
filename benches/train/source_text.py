"""Text that needs no download: the Python sources of the installed packages."""

import random
import sysconfig
from pathlib import Path

import numpy as np
import tokenizers
import torch

# These have little generated or repeated code.
PACKAGES = ["jax", "matplotlib", "networkx", "numpy", "pandas", "scipy", "sklearn", "sympy", "torch"]
MAX_FILE_BYTES = 200_000
VALIDATION_FRACTION = 0.04


def load_tokens(vocabulary: int, byte_count: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Training and validation tokens from disjoint files, about `byte_count` bytes in all, under a byte-pair code."""
    root = Path(sysconfig.get_path("purelib"))
    paths = sorted(path for package in PACKAGES for path in (root / package).rglob("*.py"))
    random.Random(0).shuffle(paths)
    texts: list[str] = []
    total = 0
    for path in paths:
        size = path.stat().st_size
        if total < byte_count and size <= MAX_FILE_BYTES:
            texts.append(path.read_text(encoding="utf-8", errors="replace"))
            total += size
    if total < byte_count:
        raise ValueError(f"the packages {PACKAGES} under {root} have {total} bytes of source; expected {byte_count}")
    split = int(len(texts) * (1 - VALIDATION_FRACTION))
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(texts[: split // 8], vocabulary, show_progress=False)
    encoded = [np.array(text.ids, np.int64) for text in tokenizer.encode_batch(texts)]
    return torch.from_numpy(np.concatenate(encoded[:split])), torch.from_numpy(np.concatenate(encoded[split:]))
