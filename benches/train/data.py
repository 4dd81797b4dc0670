"""Public data sets, read from the Debian packages in `PACKAGES`."""

import functools
import gzip
import re
from pathlib import Path

import numpy as np
import tokenizers
import torch

GCIDE = Path("/usr/share/dictd/gcide.dict.dz")
FASHION = Path("/usr/share/datasets/fashion-mnist")
WORDNET = Path("/usr/share/wordnet/data.noun")
PACKAGES = {"dict-gcide": GCIDE, "dataset-fashion-mnist": FASHION, "wordnet-base": WORDNET}

VOCABULARY_SIZE = 512


def find_missing_packages() -> set[str]:
    return {package for package, path in PACKAGES.items() if not path.exists()}


def get_fixed_permutation(count: int) -> torch.Tensor:
    return torch.randperm(count, generator=torch.Generator().manual_seed(0))


@functools.cache
def load_dictionary() -> list[str]:
    """Paragraphs of the GNU Collaborative International Dictionary of English: a third of them, in a fixed shuffle."""
    text = gzip.decompress(GCIDE.read_bytes()).decode("latin-1").replace("[1913 Webster]", "")
    paragraphs = text.split("\n\n")
    return [
        " ".join(paragraphs[index].split()) + "\n" for index in get_fixed_permutation(len(paragraphs))[::3].tolist()
    ]


@functools.cache
def load_tokens() -> torch.Tensor:
    """The dictionary under a byte-pair vocabulary that is trained on its first paragraphs."""
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(load_dictionary()[:5000], VOCABULARY_SIZE, show_progress=False)
    return torch.tensor([token for encoding in tokenizer.encode_batch(load_dictionary()) for token in encoding.ids])


@functools.cache
def load_words(vocabulary_size: int) -> torch.Tensor:
    """The dictionary's words as ranks by frequency, with those beyond `vocabulary_size` removed."""
    words = re.findall(r"[a-z]{3,}", " ".join(load_dictionary()).lower())
    _, codes, counts = np.unique(words, return_inverse=True, return_counts=True)
    ranks = np.argsort(np.argsort(-counts, kind="stable"))[codes]
    return torch.from_numpy(ranks[ranks < vocabulary_size])


@functools.cache
def load_fashion_mnist(split: str) -> tuple[torch.Tensor, torch.Tensor]:
    """Fashion-MNIST's images and labels. `split` is "train" or "t10k"."""
    images, labels = (
        torch.from_numpy(np.frombuffer(gzip.decompress((FASHION / name).read_bytes()), np.uint8, offset=header).copy())
        for name, header in [(f"{split}-images-idx3-ubyte.gz", 16), (f"{split}-labels-idx1-ubyte.gz", 8)]
    )
    return (images.view(-1, 1, 28, 28) / 255 - 0.286) / 0.353, labels.long()


@functools.cache
def load_glosses() -> tuple[list[str], torch.Tensor]:
    """WordNet's definitions of nouns in a fixed shuffle, each with its lexicographers' file: one of 26 classes."""
    lines = [line for line in WORDNET.read_text().splitlines() if not line.startswith(" ")]
    lines = [lines[index] for index in get_fixed_permutation(len(lines)).tolist()]
    first_noun_file = 3
    classes = [int(line.split()[1]) - first_noun_file for line in lines]
    return [line.partition("| ")[2].partition(";")[0].strip() for line in lines], torch.tensor(classes)
