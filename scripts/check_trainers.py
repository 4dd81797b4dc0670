"""Fine-tunes distilgpt2 with the code in docs/pytorch.md, under Trainer and under Lightning. It is too slow for CI.

.venv/bin/python scripts/check_trainers.py
"""

import contextlib
import re
import tempfile
from pathlib import Path
from typing import Any

import torch

PAGE = Path(__file__).resolve().parents[1] / "docs/pytorch.md"


def compute_loss(namespace: dict[str, Any]) -> float:
    tokens = torch.stack([example["input_ids"] for example in namespace["examples"][:8]])
    with torch.no_grad():
        return float(namespace["model"].eval()(tokens, labels=tokens).loss)


def main() -> None:
    section = PAGE.read_text("utf-8").split("\n## Trainers\n")[1].split("\n## ")[0]
    setup, *trainer_blocks = re.findall(r"```py\n(.*?)```", section, re.DOTALL)
    for label, block in zip(("Trainer", "Lightning"), trainer_blocks, strict=True):
        namespace: dict[str, Any] = {}
        with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
            exec(setup, namespace)
            initial_loss = compute_loss(namespace)
            exec(block, namespace)
        final_loss = compute_loss(namespace)
        report = namespace["report"]
        print(f"{label}: loss {initial_loss:.2f} -> {final_loss:.2f} in {report.steps_applied} steps")
        assert final_loss < 0.5 * initial_loss and report.steps_skipped == 0
        assert 0 < report.params["transformer.h.0.mlp.c_fc.weight"].captured <= 1


if __name__ == "__main__":
    main()
