"""Trains a small Flax transformer, whose layers are scanned, to predict the next byte of a text.

With --checkpoint it saves its last step, and resumes from it when it is run again.
"""

import argparse
import functools
from pathlib import Path
from typing import Any

import flax.linen as nn
import flax.serialization
import jax
import numpy as np
import optax

import nystep.jax

WIDTH, LAYERS, CONTEXT, BATCH = 64, 2, 32, 16


class Block(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array, mask: jax.Array) -> tuple[jax.Array, None]:
        x += nn.MultiHeadAttention(num_heads=4)(nn.LayerNorm()(x), mask=mask)
        hidden = nn.gelu(nn.Dense(4 * WIDTH)(nn.LayerNorm()(x)))
        return x + nn.Dense(WIDTH)(hidden), None


class Transformer(nn.Module):
    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        x = nn.Embed(256, WIDTH)(tokens) + self.param("position", nn.initializers.normal(0.02), (CONTEXT, WIDTH))
        layers = nn.scan(Block, {"params": 0}, split_rngs={"params": True}, in_axes=nn.broadcast, length=LAYERS)
        x, _ = layers(name="layers")(x, nn.make_causal_mask(tokens))
        return nn.Dense(256)(nn.LayerNorm()(x))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, nargs="?", default=Path(__file__), help="by default, this program")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--stop", type=int, help="the step to stop at, if not the last")
    parser.add_argument("--checkpoint", type=Path)
    arguments = parser.parse_args()
    windows = np.lib.stride_tricks.sliding_window_view(np.fromfile(arguments.text, np.uint8), CONTEXT + 1)

    model = Transformer()
    tx = nystep.jax.optimizer(
        optax.warmup_cosine_decay_schedule(0, 1e-2, arguments.steps // 10, arguments.steps),
        rank=16,
        clip_norm=1.0,
        weight_decay=0.1,
        per_leaf={"*/bias": {"weight_decay": 0}, "*/scale": {"weight_decay": 0}},
    )
    params = jax.jit(model.init)(jax.random.key(0), windows[:1, :-1])["params"]
    state = tx.init(params)
    if arguments.checkpoint and arguments.checkpoint.exists():
        params, state = flax.serialization.from_bytes((params, state), arguments.checkpoint.read_bytes())
    print(tx.describe(params))

    def compute_loss(params: Any, batch: jax.Array) -> Any:
        logits = model.apply({"params": params}, batch[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch[:, 1:].astype(int)).mean()

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def train_step(params: Any, state: nystep.jax.State, batch: jax.Array) -> tuple[Any, nystep.jax.State, jax.Array]:
        loss, grads = jax.value_and_grad(compute_loss)(params, batch)
        return *tx.step(grads, state, params), loss

    for step in range(int(state.count) + 1, (arguments.stop or arguments.steps) + 1):
        params, state, loss = train_step(params, state, np.random.default_rng(step).choice(windows, BATCH))
        if step % 10 == 0:
            print(f"step {step:4}  loss {loss:.3f}")
    if arguments.checkpoint:
        temporary_path = arguments.checkpoint.with_name(arguments.checkpoint.name + ".tmp")
        temporary_path.write_bytes(flax.serialization.to_bytes((params, state)))
        temporary_path.replace(arguments.checkpoint)


if __name__ == "__main__":
    main()
