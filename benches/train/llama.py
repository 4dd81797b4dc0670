"""The Llama architecture: RMSNorm, rotary attention, SwiGLU and an untied head, initialised as in transformers."""

import torch
from torch import Tensor, nn
from torch.nn import functional

HEAD_WIDTH = 32


def apply_rotary_embedding(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


def compute_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    if q.is_cuda:
        return functional.scaled_dot_product_attention(q, k, v, is_causal=True)
    # At the CPU jobs' context, plain products are faster than the fused attention kernel.
    scores, positions = q @ k.mT / HEAD_WIDTH**0.5, torch.arange(q.shape[-2])
    attended: Tensor = scores.float().masked_fill(positions[:, None] < positions, -torch.inf).softmax(-1) @ v
    return attended


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        hidden = 32 * round(width / 12)
        self.attention_norm, self.mlp_norm = nn.RMSNorm(width, 1e-6), nn.RMSNorm(width, 1e-6)
        self.q, self.k, self.v, self.o = (nn.Linear(width, width, bias=False) for _ in range(4))
        self.gate, self.up = (nn.Linear(width, hidden, bias=False) for _ in range(2))
        self.down = nn.Linear(hidden, width, bias=False)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        normed = self.attention_norm(x)
        q, k, v = (layer(normed).unflatten(-1, (-1, HEAD_WIDTH)).transpose(1, 2) for layer in (self.q, self.k, self.v))
        attended = compute_attention(apply_rotary_embedding(q, cos, sin), apply_rotary_embedding(k, cos, sin), v)
        x = x + self.o(attended.transpose(1, 2).flatten(2))
        normed = self.mlp_norm(x)
        out: Tensor = x + self.down(functional.silu(self.gate(normed)) * self.up(normed))
        return out


class Llama(nn.Module):
    cos: Tensor
    sin: Tensor

    def __init__(self, vocabulary_size: int, width: int, layer_count: int, context_length: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocabulary_size, width)
        self.blocks = nn.ModuleList(Block(width) for _ in range(layer_count))
        self.norm, self.head = nn.RMSNorm(width, 1e-6), nn.Linear(width, vocabulary_size, bias=False)
        for weights in self.parameters():
            if weights.dim() == 2:
                nn.init.normal_(weights, std=0.02)
        angles = torch.outer(torch.arange(context_length), 1e4 ** -(torch.arange(0, HEAD_WIDTH, 2) / HEAD_WIDTH))
        self.register_buffer("cos", angles.cos())
        self.register_buffer("sin", angles.sin())

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.embedding(tokens)
        for block in self.blocks:
            x = block(x, self.cos, self.sin)
        logits: Tensor = self.head(self.norm(x))
        return logits
