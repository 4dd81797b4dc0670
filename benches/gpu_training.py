"""Pre-trains a Llama of 34M weights on a GPU under AdamW, Muon and the CLEAN rules, on the installed Python sources.

The baselines' settings are searched one at a time, in factors of two. The CLEAN rules get their defaults, and the rate
of one-rate AdamW.
Each finished run is appended to a journal, from which a later call resumes.
"""

import argparse
import json
import math
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

import nystep.torch
from train.interpolation import interpolate_cost
from train.llama import Llama
from train.source_text import load_tokens

VOCABULARY_SIZE, WIDTH, LAYER_COUNT, CONTEXT_LENGTH, BATCH_SIZE = 8192, 512, 8, 256, 32
STEP_COUNT = 600
TEXT_BYTES = 24_000_000
VALIDATION_BATCHES = 16
SEED_COUNT = 3

Settings = dict[str, Any]
"""`rule` and `lr`. `embedding_scale`, `head_scale` and `norm_scale` multiply the rate of those parameters. `steps` and
`seed` describe the run, and the rest are the optimizer's options."""
Result = dict[str, float]


def create_model(seed: int) -> Llama:
    torch.manual_seed(seed)
    with torch.device("cuda"):
        return Llama(VOCABULARY_SIZE, WIDTH, LAYER_COUNT, CONTEXT_LENGTH)


def create_optimizer(model: Llama, settings: Settings) -> tuple[torch.optim.Optimizer, Callable[[], object]]:
    """The optimizer, and a function that clips the gradients and steps."""
    options = {key: value for key, value in settings.items() if key not in ("steps", "seed")}
    rule, lr = options.pop("rule"), options.pop("lr")
    options.setdefault("weight_decay", 0.1)
    boundary_options: Settings = {"rule": "adamw", "beta1": 0.9, "beta2": 0.99} if rule == "muon" else {}
    norms = [weights for weights in model.parameters() if weights.dim() == 1]
    groups: list[Settings] = [
        {"params": [weights for weights in model.blocks.parameters() if weights.dim() == 2], "lr": lr},
        {"params": [model.embedding.weight], "lr": lr * options.pop("embedding_scale", 1), **boundary_options},
        {"params": [model.head.weight], "lr": lr * options.pop("head_scale", 1), **boundary_options},
        {"params": norms, "lr": lr * options.pop("norm_scale", 1), "weight_decay": 0.0, **boundary_options},
    ]
    if "beta1_complement" in options:
        options["beta1"] = 1 - options.pop("beta1_complement")
    if rule != "adamw":
        optimizer = nystep.torch.Optimizer(groups, lr, rule=rule, clip_norm=1, module=model, **options)
        return optimizer, optimizer.step
    betas = options.pop("beta1", 0.9), 1 - options.pop("beta2_complement", 0.02)
    adamw, parameters = torch.optim.AdamW(groups, lr, betas, fused=True, **options), list(model.parameters())

    def step() -> None:
        nn.utils.clip_grad_norm_(parameters, 1.0, foreach=True)
        adamw.step()

    return adamw, step


class Trainer:
    """One model for all runs, whose forward and backward passes are a CUDA graph."""

    def __init__(self) -> None:
        self.training, self.validation = (
            tokens.cuda().unfold(0, CONTEXT_LENGTH + 1, CONTEXT_LENGTH)
            for tokens in load_tokens(VOCABULARY_SIZE, TEXT_BYTES)
        )
        self.model, self.batch = create_model(0), self.training[:BATCH_SIZE].clone()
        stream, self.graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            self.compute_loss(self.batch).backward()
        self.model.zero_grad()
        with torch.cuda.graph(self.graph, stream=stream):
            self.compute_loss(self.batch).backward()

    def compute_loss(self, batch: Tensor) -> Tensor:
        with torch.autocast("cuda", torch.bfloat16, cache_enabled=False):
            return functional.cross_entropy(self.model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())

    def select_batches(self, sequences: Tensor, count: int, seed: int) -> Tensor:
        """`count` batches, in which no sequence repeats."""
        order = torch.randperm(len(sequences), generator=torch.Generator().manual_seed(seed))
        return sequences[order[: count * BATCH_SIZE].view(count, BATCH_SIZE).cuda()]

    def train(self, settings: Settings) -> Result:
        """The rate warms up for a tenth of the steps, and decays linearly to zero."""
        steps, seed = settings.get("steps", STEP_COUNT), settings.get("seed", 0)
        self.model.load_state_dict(create_model(seed).state_dict())
        optimizer, step = create_optimizer(self.model, settings)
        rates, warmup = [group["lr"] for group in optimizer.param_groups], steps // 10
        batches = self.select_batches(self.training, steps, seed)
        torch.cuda.synchronize()
        start = time.perf_counter()
        for index, batch in enumerate(batches):
            for group, rate in zip(optimizer.param_groups, rates, strict=True):
                group["lr"] = rate * min((index + 1) / warmup, (steps - index) / (steps - warmup))
            self.batch.copy_(batch)
            self.graph.replay()
            step()
        torch.cuda.synchronize()
        seconds = time.perf_counter() - start
        with torch.no_grad():
            losses = [self.compute_loss(batch) for batch in self.select_batches(self.validation, VALIDATION_BATCHES, 0)]
        state_bytes = sum(array.nbytes for arrays in optimizer.state.values() for array in arrays.values())
        return {"loss": float(torch.stack(losses).mean()), "seconds": seconds, "state_bytes": state_bytes}


class Study:
    def __init__(self, journal: Path) -> None:
        self.journal, self.trainer = journal, Trainer()
        journal.touch()
        self.runs: list[dict[str, Any]] = [json.loads(line) for line in journal.read_text().splitlines()]

    def get_result(self, settings: Settings) -> Result:
        if not any(run["settings"] == settings for run in self.runs):
            self.runs.append({"settings": settings, "result": self.trainer.train(settings)})
            with self.journal.open("a") as file:
                print(json.dumps(self.runs[-1]), file=file)
            print(json.dumps(self.runs[-1]), flush=True)
        result: Result = next(run["result"] for run in self.runs if run["settings"] == settings)
        return result

    def get_loss(self, settings: Settings) -> float:
        """Infinite for a negative β₁, and for a run that diverges."""
        loss = self.get_result(settings)["loss"] if settings.get("beta1_complement", 0) <= 1 else math.inf
        return loss if math.isfinite(loss) else math.inf

    def tune_settings(self, settings: Settings, keys: list[str]) -> Settings:
        """Doubles or halves each of `keys` in order, while that lowers the loss by over 0.005."""
        for key in keys:
            start = settings
            for factor in (2, 0.5):
                while (
                    self.get_loss(candidate := settings | {key: settings[key] * factor})
                    < self.get_loss(settings) - 0.005
                ):
                    settings = candidate
                if settings != start:
                    break
        return settings

    def interpolate_result(self, settings: Settings, loss: float) -> tuple[float, float] | None:
        """The steps and the seconds of a run that ends at `loss`, between the two finished runs that bracket it."""
        long_steps, long = STEP_COUNT, self.get_result(settings)
        for steps in (STEP_COUNT * 3 // 4, STEP_COUNT // 2, STEP_COUNT // 3):
            short = self.get_result(settings | {"steps": steps})
            if long["loss"] <= loss < short["loss"]:
                return (
                    interpolate_cost(loss, (long["loss"], long_steps), (short["loss"], steps)),
                    interpolate_cost(loss, (long["loss"], long["seconds"]), (short["loss"], short["seconds"])),
                )
            long_steps, long = steps, short
        return None

    def format_row(self, name: str, settings: Settings, seed_count: int, polar: Settings) -> str:
        """The last two cells have the steps and the time of `polar` to this run's loss on seed 0, as fractions."""
        result = self.get_result(settings)
        losses = [result["loss"], *(self.get_loss(settings | {"seed": seed}) for seed in range(1, seed_count))]
        cells = [
            name,
            json.dumps(settings),
            f"{statistics.mean(losses):.3f}" + (f" ± {statistics.stdev(losses):.3f}" if seed_count > 1 else ""),
            f"{result['seconds']:.1f}",
            f"{result['state_bytes'] / 1e6:.0f}",
        ]
        match = self.interpolate_result(polar, result["loss"]) if settings != polar else None
        cells += [f"{match[0] / STEP_COUNT:.2f}", f"{match[1] / result['seconds']:.2f}"] if match else ["", ""]
        return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--journal", type=Path, default=Path("target/gpu-training.jsonl"))
    parser.add_argument("--run", nargs="+", type=json.loads, help="only these runs, each as JSON settings")
    arguments = parser.parse_args()
    arguments.journal.parent.mkdir(parents=True, exist_ok=True)
    study = Study(arguments.journal)
    if arguments.run:
        for settings in arguments.run:
            study.get_result(settings)
        return

    one_rate = study.tune_settings({"rule": "adamw", "lr": 1e-3, "beta1_complement": 0.1}, ["lr", "beta1_complement"])
    scales = {"embedding_scale": 16, "head_scale": 2, "norm_scale": 4}
    by_role = study.tune_settings(one_rate | scales, ["lr", "embedding_scale", "head_scale"])
    muon = {"rule": "muon", "lr": 4 * by_role["lr"], "beta1_complement": 0.1} | {
        key: by_role[key] / 4 for key in scales
    }
    muon = study.tune_settings(muon, ["lr", "beta1_complement", "embedding_scale", "head_scale"])
    clean = {"rule": "clean", "lr": one_rate["lr"]}
    polar = clean | {"rule": "clean-polar"}
    rows = [
        study.format_row(name, settings, seed_count, polar)
        for name, settings, seed_count in [
            ("`clean-polar`, at AdamW's one rate", polar, SEED_COUNT),
            ("AdamW, one rate", one_rate, SEED_COUNT),
            ("AdamW, a rate for each role", by_role, SEED_COUNT),
            ("Muon, a rate for each role", muon, SEED_COUNT),
            ("`clean`, at AdamW's one rate", clean, 1),
            ("AdamW, at a third of its one rate", one_rate | {"lr": clean["lr"] / 3}, 1),
            ("`clean`, at that rate", clean | {"lr": clean["lr"] / 3}, 1),
        ]
    ]
    header = "Settings | Validation loss | Seconds | State, MB | Steps of `clean-polar` to it | Time"
    print(f"\n| On {torch.cuda.get_device_name()} | {header} |", "|---" * 7 + "|", *rows, sep="\n")


if __name__ == "__main__":
    main()
