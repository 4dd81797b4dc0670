"""The jobs: each a model, a stream of training losses and a loss on held-out data. A seed fixes all three."""

import copy
import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
import transformers
from torch import Tensor, nn
from torch.nn import functional

from . import data
from .llama import Llama
from .lora import add_lora_factors

CONTEXT_LENGTH = 64
ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
DECODER = "distilbert/distilgpt2"
RESNET = "microsoft/resnet-18"
HAS_BF16 = any(torch.cpu.get_capabilities().get(feature) for feature in ("avx512_bf16", "amx_bf16", "bf16"))
"""Whether the transformers multiply in bf16, which is ten times slower than f32 with no instructions for it."""


@dataclass
class Task:
    model: nn.Module
    compute_loss: Callable[[], Tensor]
    """The loss on the next batch."""
    validate: Callable[[], Tensor]
    boundary_modules: tuple[nn.Module, ...] = ()
    """Embeddings, heads and input layers, which Muon, GaLore and APOLLO leave to AdamW."""


@dataclass(frozen=True)
class Job:
    name: str
    title: str
    create_task: Callable[[torch.Generator], Task]
    """The weights come from the global seed, and the batches from the generator."""
    steps: int
    lr: float
    """Where the search for AdamW's rate starts."""
    clip_norm: float = 0
    package: str = ""
    """The Debian package that has its data."""
    parent: str | None = None
    """A cheaper job, whose tuned settings this one's searches start from."""
    excluded_optimizers: tuple[str, ...] = ()
    """Optimizers that are not run on it."""
    is_held_out: bool = False
    """Whether every optimizer takes its parent's settings with no search, and the rates scale by `lr`."""

    @property
    def is_pretraining(self) -> bool:
        return self.name.startswith("llama")

    def create_seeded_task(self, seed: int) -> Task:
        torch.manual_seed(seed)
        return self.create_task(torch.Generator().manual_seed(seed))


@torch.compile(dynamic=False)
def compute_next_token_loss(model: Llama, windows: Tensor) -> Tensor:
    with torch.autocast("cpu", torch.bfloat16, enabled=HAS_BF16):
        logits = model(windows[:, :-1])
    return functional.cross_entropy(logits.float().flatten(0, 1), windows[:, 1:].flatten())


def create_pretraining_task(width: int, batch_size: int, generator: torch.Generator) -> Task:
    """`batch_size` tokens per step, in microbatches of 1,024. No window is seen twice."""
    model = Llama(data.VOCABULARY_SIZE, width, 2, CONTEXT_LENGTH)
    windows = data.load_tokens().unfold(0, CONTEXT_LENGTH + 1, CONTEXT_LENGTH)
    training, validation = windows[:-512], windows[-512:]
    batches = iter(torch.randperm(len(training), generator=generator).split(1024 // CONTEXT_LENGTH))

    def compute_loss() -> Tensor:
        return torch.stack(
            [compute_next_token_loss(model, training[next(batches)]) for _ in range(batch_size // 1024)]
        ).mean()

    @torch.enable_grad()  # so that the compiled training graph is reused
    def validate() -> Tensor:
        return torch.stack(
            [
                compute_next_token_loss(model, microbatch).detach()
                for microbatch in validation.split(1024 // CONTEXT_LENGTH)
            ]
        ).mean()

    return Task(model, compute_loss, validate, (model.embedding, model.head))


@functools.cache
def load_pretrained_encoder() -> tuple[transformers.PreTrainedModel, dict[str, Tensor], Tensor]:
    texts, classes = data.load_glosses()
    texts, classes = texts[:8192], classes[:8192]
    tokenizer = transformers.AutoTokenizer.from_pretrained(ENCODER)
    inputs = tokenizer(texts, padding="max_length", truncation=True, max_length=20, return_tensors="pt")
    return transformers.AutoModel.from_pretrained(ENCODER, add_pooling_layer=False), dict(inputs), classes


def create_finetuning_task(generator: torch.Generator) -> Task:
    """All of the encoder is trained, without dropout, under a new head on the mean of its outputs."""
    encoder, inputs, classes = load_pretrained_encoder()
    model = nn.ModuleDict({"encoder": copy.deepcopy(encoder), "head": nn.Linear(encoder.config.hidden_size, 26)}).eval()
    batches = iter((1024 + torch.randperm(len(classes) - 1024, generator=generator)).split(16))

    def compute_loss(rows: Tensor) -> Tensor:
        mask = inputs["attention_mask"][rows]
        with torch.autocast("cpu", torch.bfloat16, enabled=HAS_BF16):
            states = model["encoder"](inputs["input_ids"][rows], mask).last_hidden_state
        pooled = (states.float() * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)
        return functional.cross_entropy(model["head"](pooled), classes[rows])

    return Task(
        model,
        lambda: compute_loss(next(batches)),
        lambda: torch.stack([compute_loss(rows) for rows in torch.arange(1024).split(64)]).mean(),
        (model.get_submodule("encoder.embeddings"), model["head"]),
    )


@functools.cache
def load_pretrained_decoder() -> tuple[nn.Module, Tensor]:
    """The model, and windows of the dictionary. Its vocabulary is cut to the tokens that occur, which halves a step."""
    text = "".join(data.load_dictionary()[:600])
    tokens = torch.tensor(transformers.AutoTokenizer.from_pretrained(DECODER)(text, verbose=False).input_ids)
    vocabulary, tokens = tokens.unique(return_inverse=True)
    model = transformers.AutoModelForCausalLM.from_pretrained(DECODER)
    tied_weights = model.get_parameter("lm_head.weight")
    tied_weights.data = tied_weights.data[vocabulary]
    return model, tokens.unfold(0, 33, 32)


def create_language_task(has_lora: bool, generator: torch.Generator) -> Task:
    """Without dropout, on two windows of 32 tokens per step."""
    pretrained, windows = load_pretrained_decoder()
    model = copy.deepcopy(pretrained)
    if has_lora:
        add_lora_factors(model, transformers.Conv1D, 8)
    batches = iter((32 + torch.randperm(len(windows) - 32, generator=generator)).split(2))

    def compute_loss(rows: Tensor) -> Tensor:
        with torch.autocast("cpu", torch.bfloat16, enabled=HAS_BF16):
            logits = model(windows[rows, :-1]).logits
        return functional.cross_entropy(logits.float().flatten(0, 1), windows[rows, 1:].flatten())

    embeddings = (model.get_submodule("transformer.wte"), model.get_submodule("transformer.wpe"))
    return Task(model, lambda: compute_loss(next(batches)), lambda: compute_loss(torch.arange(32)), embeddings)


def create_transfer_task(generator: torch.Generator) -> Task:
    """All of an ImageNet ResNet is trained, under a new head, on Fashion-MNIST images at twice their size."""
    backbone = transformers.AutoModel.from_pretrained(RESNET)
    model = nn.ModuleDict({"backbone": backbone, "head": nn.Linear(backbone.config.hidden_sizes[-1], 10)}).train()
    batches = iter(torch.randperm(len(data.load_fashion_mnist("train")[1]), generator=generator).split(16))

    def compute_loss(split: str, rows: Tensor) -> Tensor:
        images, labels = data.load_fashion_mnist(split)
        pixels = functional.interpolate(images[rows], scale_factor=2, mode="bilinear").expand(-1, 3, -1, -1)
        return functional.cross_entropy(model["head"](backbone(pixels).pooler_output.flatten(1)), labels[rows])

    def validate() -> Tensor:
        model.eval()
        return torch.stack([compute_loss("t10k", rows) for rows in torch.arange(1024).split(64)]).mean()

    return Task(model, lambda: compute_loss("train", next(batches)), validate, (backbone.embedder, model["head"]))


def create_classification_task(generator: torch.Generator) -> Task:
    layers: list[nn.Module] = []
    for inputs, outputs in [(1, 16), (16, 48), (48, 96)]:
        layers += [nn.Conv2d(inputs, outputs, 3, stride=2, padding=1), nn.ReLU()]
    model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(96 * 4 * 4, 128), nn.ReLU(), nn.Linear(128, 10))
    images, labels = data.load_fashion_mnist("train")
    batches = iter(torch.randperm(len(labels), generator=generator).split(64))

    def compute_loss() -> Tensor:
        rows = next(batches)
        return functional.cross_entropy(model(images[rows]), labels[rows])

    def validate() -> Tensor:
        images, labels = data.load_fashion_mnist("t10k")
        batches = zip(images.split(500), labels.split(500), strict=True)
        return torch.stack([functional.cross_entropy(model(x), y) for x, y in batches]).mean()

    return Task(model, compute_loss, validate, (model[0], model[-1]))


def create_poisson_task(generator: torch.Generator) -> Task:
    """Δu = f on [−1, 1]² with u = 0 on the boundary, whose solution is sin(πx) sin(2πy). Steps are full-batch."""
    layers = [nn.Linear(inputs, outputs) for inputs, outputs in [(2, 96), (96, 96), (96, 96), (96, 1)]]

    def evaluate_network(points: Tensor) -> tuple[Tensor, Tensor]:
        """The network and its Laplacian, carried forward through the layers."""
        value, gradient, laplacian = points, torch.eye(2)[:, None], torch.zeros(1, 2)
        for layer in layers:
            value, gradient, laplacian = layer(value), gradient @ layer.weight.T, laplacian @ layer.weight.T
            if layer is not layers[-1]:
                value = value.tanh()
                derivative = 1 - value.square()
                laplacian = derivative * (laplacian - 2 * value * gradient.square().sum(0))
                gradient = derivative * gradient
        return value[:, 0], laplacian[:, 0]

    def create_loss(count: int) -> Callable[[], Tensor]:
        points = 2 * torch.quasirandom.SobolEngine(2, scramble=True, seed=count).draw(count) - 1
        coordinates, ones = torch.linspace(-1, 1, count // 16), torch.ones(count // 16)
        boundary = torch.cat(
            [torch.stack(pair, 1) for end in (ones, -ones) for pair in [(coordinates, end), (end, coordinates)]]
        )
        source = -(math.pi * points[:, 0]).sin() * (2 * math.pi * points[:, 1]).sin()

        def compute_loss() -> Tensor:
            value, laplacian = evaluate_network(torch.cat([points, boundary]))
            return (laplacian[:count] / (5 * math.pi**2) - source).square().mean() + value[count:].square().mean()

        return compute_loss

    return Task(nn.ModuleList(layers), create_loss(256), create_loss(4096), (layers[0], layers[-1]))


def create_skip_gram_task(generator: torch.Generator) -> Task:
    """word2vec with five negative samples. A step touches about a tenth of the rows, and rare rows very seldom."""
    vocabulary_size = 8000
    words = data.load_words(vocabulary_size)
    centres, contexts = (nn.Embedding(vocabulary_size, 64) for _ in range(2))
    for embedding in centres, contexts:
        nn.init.normal_(embedding.weight, std=0.05)
    split = len(words) - 30000

    def compute_loss(positions: Tensor, generator: torch.Generator) -> Tensor:
        context_positions = positions + torch.randint(1, 4, positions.shape, generator=generator)
        sample_positions = torch.cat(
            [context_positions[:, None], torch.randint(split, (len(positions), 5), generator=generator)], 1
        )
        scores = (contexts(words[sample_positions]) * centres(words[positions])[:, None]).sum(2)
        return functional.softplus(scores * torch.tensor([-1, 1, 1, 1, 1, 1])).sum(1).mean()

    return Task(
        nn.ModuleList([centres, contexts]),
        lambda: compute_loss(torch.randint(split - 3, (1024,), generator=generator), generator),
        lambda: compute_loss(torch.arange(split, len(words) - 3), torch.Generator().manual_seed(0)),
    )


def create_ratings_task(generator: torch.Generator) -> Task:
    """Factorises a synthetic matrix of rank 8 from noisy entries, whose rows and columns have Zipf frequencies."""
    sizes, data_generator = (4000, 2000), torch.Generator().manual_seed(0)
    true_factors = [torch.randn(size, 8, generator=data_generator) / 8**0.25 for size in sizes]
    frequencies = [torch.arange(1, size + 1.0) ** -0.8 for size in sizes]
    embeddings = [nn.Embedding(size, 48) for size in sizes]
    for embedding in embeddings:
        nn.init.normal_(embedding.weight, std=0.05)

    def compute_loss(count: int, generator: torch.Generator) -> Tensor:
        users, items = (torch.multinomial(weights, count, True, generator=generator) for weights in frequencies)
        observed = (true_factors[0][users] * true_factors[1][items]).sum(1) + 0.3 * torch.randn(
            count, generator=generator
        )
        return functional.mse_loss((embeddings[0](users) * embeddings[1](items)).sum(1), observed)

    return Task(
        nn.ModuleList(embeddings), lambda: compute_loss(256, generator), lambda: compute_loss(30000, data_generator)
    )


def create_llama_job(
    width: int, batch_size: int, lr: float, excluded_optimizers: tuple[str, ...], parent: str | None = None
) -> Job:
    title = f"Llama, width {width}, {batch_size:,} tokens a step"
    steps = {1024: 1000, 4096: 300}[batch_size]
    return Job(
        f"llama-{width}-{batch_size}",
        title,
        functools.partial(create_pretraining_task, width, batch_size),
        steps,
        lr,
        1,
        "dict-gcide",
        parent,
        excluded_optimizers,
    )


LOW_RANK_OPTIMIZERS = ("galore", "apollo", "clean-core")


def create_language_job(name: str, title: str, has_lora: bool, lr: float) -> Job:
    create_task = functools.partial(create_language_task, has_lora)
    return Job(name, title, create_task, 40, lr, 1, "dict-gcide", None, ("muon", "soap", *LOW_RANK_OPTIMIZERS))


JOBS = {
    job.name: job
    for job in [
        create_llama_job(128, 1024, 4e-3, LOW_RANK_OPTIMIZERS),
        create_llama_job(128, 4096, 4e-3, ()),
        create_llama_job(256, 1024, 2e-3, LOW_RANK_OPTIMIZERS, parent="llama-128-1024"),
        create_llama_job(256, 4096, 2e-3, LOW_RANK_OPTIMIZERS, parent="llama-128-4096"),
        # AdamW's best rate is inversely proportional to the width on the two smaller models.
        replace(
            create_llama_job(384, 4096, 2e-3 * 256 / 384, ("soap", *LOW_RANK_OPTIMIZERS), parent="llama-256-4096"),
            steps=360,
            is_held_out=True,
        ),
        Job("cnn", "CNN on Fashion-MNIST", create_classification_task, 500, 4e-3, 1, "dataset-fashion-mnist"),
        Job("pinn", "Full-batch PINN", create_poisson_task, 1000, 8e-3),
        Job("words", "Skip-gram embeddings", create_skip_gram_task, 600, 16e-3, 0, "dict-gcide"),
        Job("ratings", "Sparse matrix factorisation", create_ratings_task, 1000, 32e-3),
        Job(
            "finetune",
            "MiniLM fine-tuned on WordNet",
            create_finetuning_task,
            100,
            25e-5,
            1,
            "wordnet-base",
            excluded_optimizers=("muon", "soap"),
        ),
        create_language_job("gpt2", "distilgpt2 fine-tuned on the dictionary", False, 25e-5),
        create_language_job("lora", "distilgpt2 with LoRA factors of rank 8", True, 4e-3),
        Job(
            "resnet",
            "ResNet-18 fine-tuned on Fashion-MNIST",
            create_transfer_task,
            100,
            1e-3,
            1,
            "dataset-fashion-mnist",
            excluded_optimizers=("muon", "soap", *LOW_RANK_OPTIMIZERS),
        ),
    ]
}
