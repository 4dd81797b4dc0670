"""The loss after a run switches from AdamW to another rule, with AdamW's state dict and with a new state."""

import copy
from collections.abc import Callable

import torch

import nystep.torch
from train.jobs import Task, create_pretraining_task

LEARNING_RATE = 3e-3
ADAMW_STEP_COUNT = 300
REPORTED_STEPS = (1, 2, 5, 20, 50)
RULES = ("clean", "clean-polar", "clean-core")


def take_step(task: Task, optimizer: torch.optim.Optimizer) -> None:
    optimizer.zero_grad()
    task.compute_loss().backward()
    optimizer.step()


def create_task(seed: int) -> Task:
    torch.manual_seed(0)
    return create_pretraining_task(128, 1024, torch.Generator().manual_seed(seed))


def main() -> None:
    torch.set_num_threads(1)
    torch.compiler.set_stance("force_eager")
    task = create_task(0)

    def create_adamw(model: torch.nn.Module) -> torch.optim.Optimizer:
        return torch.optim.AdamW(model.parameters(), LEARNING_RATE, (0.9, 0.95), weight_decay=0.1)

    adamw = create_adamw(task.model)
    for step in range(ADAMW_STEP_COUNT):
        adamw.param_groups[0]["lr"] = LEARNING_RATE * min(1, (step + 1) / 30)
        take_step(task, adamw)
    print(f"Validation loss at the switch: {task.validate():.3f}. Its change after this many steps:\n")
    print("| Rule | State |", " | ".join(map(str, REPORTED_STEPS)), "|")
    initial_loss = task.validate()

    def print_row(
        label: str, create_optimizer: Callable[[torch.nn.Module], torch.optim.Optimizer], loads: bool
    ) -> None:
        continued = create_task(1)
        continued.model.load_state_dict(task.model.state_dict())
        optimizer = create_optimizer(continued.model)
        if loads:
            optimizer.load_state_dict(copy.deepcopy(adamw.state_dict()))
        changes = []
        for step in range(1, REPORTED_STEPS[-1] + 1):
            take_step(continued, optimizer)
            if step in REPORTED_STEPS:
                changes.append(f"{continued.validate() - initial_loss:+.3f}")
        print(f"| {label} | {'imported' if loads else 'new'} |", " | ".join(changes), "|", flush=True)

    print_row("AdamW", create_adamw, True)
    for rule in RULES:

        def create_optimizer(model: torch.nn.Module, rule: str = rule) -> torch.optim.Optimizer:
            return nystep.torch.Optimizer(model, LEARNING_RATE, weight_decay=0.1, rule=rule)

        for loads in (True, False):
            print_row(f"`{rule}`", create_optimizer, loads)


if __name__ == "__main__":
    main()
