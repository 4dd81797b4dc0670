"""Fine-tunes a pretrained encoder with Hugging Face's Trainer, to classify questions as about weather or food.

python examples/python/trainer_finetune.py DIRECTORY                                # saves every 6 steps
python examples/python/trainer_finetune.py OTHER --resume DIRECTORY/checkpoint-6    # resumes
"""

import argparse
import itertools
from typing import Any

import transformers

import nystep.torch

TOPICS = [
    ["rain", "snow", "fog", "thunder", "frost", "wind", "hail", "drizzle", "sunshine", "sleet"],
    ["bread", "soup", "cheese", "rice", "pasta", "salad", "cake", "curry", "noodles", "pizza"],
]
QUESTIONS = ["will there be {} tomorrow?", "how much {} did you have?", "is {} common here?", "do you like {}?"]


def create_examples(tokenizer: Any, words: slice) -> list[dict[str, Any]]:
    return [
        {**tokenizer(question.format(word)), "label": label}
        for label, topic in enumerate(TOPICS)
        for word, question in itertools.product(topic[words], QUESTIONS)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("output_directory", help="for the checkpoints")
    parser.add_argument("--resume", metavar="CHECKPOINT")
    parser.add_argument(
        "--model", default="sentence-transformers/all-MiniLM-L6-v2", help="a name on the Hub, or a directory"
    )
    arguments = parser.parse_args()

    transformers.set_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(arguments.model, num_labels=len(TOPICS))
    settings = transformers.TrainingArguments(
        arguments.output_directory,
        max_steps=12,
        save_steps=6,
        warmup_steps=2,
        weight_decay=0.01,
        # Trainer would clip in a pass of its own. `clip_norm` below does it within the step.
        max_grad_norm=0,
        disable_tqdm=True,
    )
    trainer = transformers.Trainer(
        model,
        settings,
        train_dataset=create_examples(tokenizer, slice(7)),
        eval_dataset=create_examples(tokenizer, slice(7, None)),
        processing_class=tokenizer,
        compute_metrics=lambda result: {"accuracy": (result[0].argmax(-1) == result[1]).mean()},
        optimizer_cls_and_kwargs=(nystep.torch.Optimizer, {"lr": 2e-4, "clip_norm": 1.0, "module": model}),
    )
    trainer.train(resume_from_checkpoint=arguments.resume)
    print(f"accuracy on unseen words: {trainer.evaluate()['eval_accuracy']:.2f}")


if __name__ == "__main__":
    main()
