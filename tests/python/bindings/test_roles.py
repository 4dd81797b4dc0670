"""The roles and the matrices of real models' parameters. Saved states depend on these tables."""

import copy
import re
from typing import Any

import flax.linen
import jax
import jax.numpy as jnp
import pytest
import torch
import torch.distributed as dist
import transformers
from torch import nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict
from torch.distributed.tensor import DeviceMesh, DTensor, Shard

import capi
import jax_support  # noqa: F401 (It configures JAX's devices, which must precede their first use.)
import nystep.jax
from nystep.torch import Optimizer


def parse_column(table: str, header: str) -> dict[str, str]:
    """Returns the cells of a `describe` column that are not "-", by parameter name."""
    headers, *rows = (re.split(r" {2,}", line) for line in table.splitlines()[:-2])
    return {row[0]: cell for row in rows if (cell := row[headers.index(header)]) != "-"}


def parse_special_roles(table: str) -> dict[str, str]:
    return {name: role for name, role in parse_column(table, "role").items() if role != "hidden"}


def create_model(class_name: str, **config: Any) -> nn.Module:
    model_type = getattr(transformers, class_name)
    return model_type(model_type.config_class(**config))


SIZES = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 4}
DECODER = {**SIZES, "vocab_size": 100, "num_key_value_heads": 2}
BERT_EMBEDDINGS = {f"bert.embeddings.{kind}_embeddings.weight": "embedding" for kind in ("position", "token_type")}
BERT_WORDS = "bert.embeddings.word_embeddings.weight"
LLAMA_ROLES = {"model.embed_tokens.weight": "embedding", "lm_head.weight": "head"}
T5_BIAS = "block.0.layer.0.SelfAttention.relative_attention_bias.weight"
# Each model's configuration, its roles other than `hidden`, and its tied embedding.
MODELS: dict[str, tuple[dict[str, Any], dict[str, str], str | None]] = {
    "GPT2LMHeadModel": (
        {"n_embd": 64, "n_layer": 1, "n_head": 4, "vocab_size": 100},
        {"transformer.wpe.weight": "embedding"},
        "transformer.wte.weight",
    ),
    "LlamaForCausalLM": (DECODER, LLAMA_ROLES, None),
    "LlamaForSequenceClassification": (
        DECODER,
        {"model.embed_tokens.weight": "embedding", "score.weight": "head"},
        None,
    ),
    "MixtralForCausalLM": (DECODER, LLAMA_ROLES, None),
    "BertForPreTraining": (
        {**SIZES, "vocab_size": 100},
        {**BERT_EMBEDDINGS, "cls.seq_relationship.weight": "head"},
        BERT_WORDS,
    ),
    "BertForMaskedLM": (
        {**SIZES, "vocab_size": 100, "tie_word_embeddings": False},
        {**BERT_EMBEDDINGS, BERT_WORDS: "embedding", "cls.predictions.decoder.weight": "head"},
        None,
    ),
    "ViTForImageClassification": (
        {**SIZES, "image_size": 32},
        {"vit.embeddings.position_embeddings": "embedding", "classifier.weight": "head"},
        None,
    ),
    "T5ForConditionalGeneration": (
        {"d_model": 64, "d_ff": 1024, "d_kv": 16, "num_layers": 1, "num_heads": 4, "vocab_size": 1000},
        {f"encoder.{T5_BIAS}": "embedding", f"decoder.{T5_BIAS}": "embedding"},
        "shared.weight",
    ),
    "GPTNeoXForCausalLM": (
        {**SIZES, "vocab_size": 100},
        {"gpt_neox.embed_in.weight": "embedding", "lm_head.weight": "head"},
        None,
    ),
}


@pytest.mark.parametrize("class_name", MODELS)
def test_the_roles_of_a_transformers_model(class_name: str) -> None:
    config, expected, tied_name = MODELS[class_name]
    model = create_model(class_name, **config)
    # Only the module shows that an embedding is tied.
    for params, tied_role in [(model.named_parameters(), "embedding"), (model, "head")]:
        actual = parse_special_roles(Optimizer(params, rule="muon").describe())
        assert actual == expected | ({tied_name: tied_role} if tied_name else {})


@pytest.mark.parametrize(
    ("name", "shape", "expected"),
    [
        ("", (50257, 768), "head"),
        ("", (32000, 4096), "head"),
        ("", (11008, 4096), "hidden"),
        ("", (36864, 4608), "hidden"),
        ("", (2304, 8), "hidden"),
        ("module.output.weight", (100, 64), "head"),
        ("layer.0.output.weight", (100, 64), "hidden"),
        ("embed_out.weight", (100, 64), "head"),
        ("mlp_head.weight", (10, 64), "head"),
        ("head.fc.weight", (10, 64), "head"),
        ("lm_head.dense.weight", (64, 64), "hidden"),
        ("pre_classifier.weight", (64, 64), "hidden"),
        ("shared.weight", (128, 4), "hidden"),
        ("embeddings_project.weight", (256, 128), "hidden"),
        ("embed_tokens.lora_embedding_B.default", (4096, 64), "hidden"),
        ("Dense_0/kernel", (9216, 128), "hidden"),
        ("Dense_1/kernel", (128, 9216), "head"),
        ("embedding.weight (8×100 Float32)", (100, 8), "embedding"),
        ("output.weight (100×8 Float32)", (8, 100), "head"),
        ("layers.2.weight (8×8 Float32)", (8, 8), "hidden"),
    ],
)
def test_the_role_of_a_name_and_a_shape(name: str, shape: tuple[int, ...], expected: str) -> None:
    optimizer = capi.Optimizer(rule="muon")
    optimizer.add(torch.empty(shape, device="meta"), name)
    assert list(parse_column(optimizer.describe(), "role").values()) == [expected]


class FlaxModel(flax.linen.Module):
    @flax.linen.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        features = flax.linen.Embed(100, 16)(tokens) + self.param(
            "pos_embedding", jax.nn.initializers.zeros, (1, 5, 16)
        )
        features = flax.linen.Dense(32)(flax.linen.MultiHeadAttention(4)(features))
        return flax.linen.Dense(100, name="lm_head")(features)


def test_the_roles_of_a_flax_model() -> None:
    params = jax.eval_shape(FlaxModel().init, jax.random.key(0), jnp.zeros((2, 5), int))["params"]
    expected = {"Embed_0/embedding": "embedding", "pos_embedding": "embedding", "lm_head/kernel": "head"}
    assert parse_special_roles(nystep.jax.optimizer(0.01, rule="muon").describe(params)) == expected


@pytest.mark.parametrize(
    ("shapes", "expected"),
    [
        ({"wq": (48, 4, 12), "wk": (48, 2, 12), "wo": (48, 48)}, {"wq": "48x48", "wk": "48x24", "wo": "48x48"}),
        ({"wq": (48, 4, 12), "wo": (4, 12, 48)}, {"wq": "48x48", "wo": "48x48"}),
        ({"wq": (2, 48, 4, 12), "wo": (2, 4, 12, 48)}, {"wq": "2 of 48x48", "wo": "2 of 48x48"}),
        ({"wq": (2, 48, 48), "wo": (2, 48, 48)}, {"wq": "2 of 48x48", "wo": "2 of 48x48"}),
        ({"weight": (16, 8, 3, 3), "bias": (16, 1, 1)}, {"weight": "16x72"}),
        ({"weight": (16, 8, 3), "bias": (16, 1)}, {"weight": "16x24"}),
        ({"weight": (16, 8, 3, 3)}, {"weight": "16x72"}),
        ({"weight": (2, 16, 8, 3, 3), "bias": (2, 16, 1, 1)}, {"weight": "2 of 16x72"}),
        ({"weight": (2, 16, 8), "bias": (2, 16)}, {"weight": "2 of 16x8"}),
        ({"kernel": (48, 4, 12)}, {"kernel": "48x48"}),
        ({"kernel": (4, 48, 12)}, {"kernel": "4 of 48x12"}),
    ],
)
def test_the_matrices_of_a_jax_module(shapes: dict[str, tuple[int, ...]], expected: dict[str, str]) -> None:
    module = "DenseGeneral_0" if "kernel" in shapes else "layer"
    params = {module: {name: jax.ShapeDtypeStruct(shape, jnp.float32) for name, shape in shapes.items()}}
    actual = parse_column(nystep.jax.optimizer(0.01, rule="muon").describe(params), "seen as")
    assert actual == {f"{module}/{name}": matrices for name, matrices in expected.items()}


def test_a_group_option_precedes_the_role_field_which_precedes_the_name() -> None:
    optimizer = capi.Optimizer(rule="muon")
    group = optimizer.add_group(role="hidden")
    optimizer.add(torch.zeros(8, 6), "embed", role=capi.lib.NYS_ROLE_HIDDEN)
    optimizer.add(torch.zeros(8, 6), "table", role=capi.lib.NYS_ROLE_EMBEDDING)
    optimizer.add(torch.zeros(8, 6), "last", role=capi.lib.NYS_ROLE_HEAD, group=group)
    optimizer.add(torch.zeros(8), "bias", role=capi.lib.NYS_ROLE_HEAD)
    table = optimizer.describe()
    assert parse_column(table, "role") == {"embed": "hidden", "table": "embedding", "last": "hidden"}
    assert list(parse_column(table, "rule").values()) == ["muon", "adamw", "muon", "adamw"]
    with pytest.raises(capi.Error, match="role is 4"):
        optimizer.add(torch.zeros(8, 6), "other", role=4)


def test_describe_shows_a_role_that_was_set_later() -> None:
    optimizer = capi.Optimizer([torch.zeros(80, 60)], rule="clean")
    optimizer.set(role="head")
    assert parse_column(optimizer.describe(), "role") == {"param0": "head"}


def test_the_experts_of_unnamed_parameters_are_separate_matrices() -> None:
    model = create_model("MixtralForCausalLM", **DECODER)
    reports = Optimizer(model.parameters()).report().params.values()
    actual = [report.matrices for report in reports]
    assert actual == [8 if ".experts." in name else 1 for name, _ in model.named_parameters()] and 8 in actual


@pytest.mark.parametrize(("infer_stacks", "matrix_count"), [(True, 3), (False, 1)])
def test_the_state_of_dtensor_experts_loads_with_and_without_a_mesh(infer_stacks, matrix_count) -> None:
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        param = nn.Parameter(DTensor.from_local(torch.zeros(3, 8, 6), DeviceMesh("cpu", [0]), [Shard(0)]))
        optimizer = Optimizer([("experts", param)], rule="muon", infer_stacks=infer_stacks)
        param.grad = torch.ones_like(param)
        optimizer.step()
        saved = optimizer.state_dict()
        if not infer_stacks:
            # Release 0.1.0 had neither option.
            del saved["param_groups"][0]["infer_stacks"], saved["param_groups"][0]["role"]
        sharded = Optimizer([("experts", param)], rule="muon")
        sharded.load_state_dict(saved)
        assert sharded.report().params["experts"].matrices == matrix_count
        saved["state"] = {0: {name: array.full_tensor() for name, array in saved["state"][0].items()}}
    finally:
        dist.destroy_process_group()
    resumed = Optimizer([("experts", nn.Parameter(torch.zeros(3, 8, 6)))], rule="muon")
    assert resumed.report().params["experts"].matrices == 3
    resumed.load_state_dict(saved)
    assert resumed.report().params["experts"].matrices == matrix_count


def test_a_module_identifies_a_long_convolution_kernel() -> None:
    model = nn.Sequential(nn.Conv1d(64, 8, 64))
    assert Optimizer(model).report().params["0.weight"].matrices == 1
    assert Optimizer(model.named_parameters()).report().params["0.weight"].matrices == 8


def test_a_parameter_list_is_an_iterable_of_unnamed_parameters() -> None:
    assert list(Optimizer(nn.ParameterList([torch.zeros(3)])).report().params) == ["param0"]


def create_language_model() -> nn.ModuleDict:
    """Its names, its layer types and its shapes each give other roles."""
    torch.manual_seed(0)
    layers = {"table": nn.Embedding(40, 24), "body": nn.Linear(24, 24), "head": nn.Linear(24, 40)}
    return nn.ModuleDict(layers)


def run_steps(model: nn.Module, optimizer: Optimizer, steps: range) -> None:
    for step in steps:
        generator = torch.Generator().manual_seed(step)
        for _, param in sorted(model.named_parameters()):
            param.grad = torch.randn(param.shape, generator=generator)
        optimizer.step()
    optimizer.zero_grad()


PARAM_SOURCES = {"module": lambda model: model, "named": nn.Module.named_parameters, "unnamed": nn.Module.parameters}


@pytest.mark.parametrize("rule", ["muon", "clean-polar"])
@pytest.mark.parametrize("saved_source", PARAM_SOURCES)
@pytest.mark.parametrize("resumed_source", PARAM_SOURCES)
def test_the_saved_state_decides_the_roles(rule: str, saved_source: str, resumed_source: str) -> None:
    model = create_language_model()
    optimizer = Optimizer(PARAM_SOURCES[saved_source](model), rule=rule)
    run_steps(model, optimizer, range(3))
    resumed_model = copy.deepcopy(model)
    resumed = Optimizer(PARAM_SOURCES[resumed_source](resumed_model), rule=rule)
    # An earlier load must leave nothing behind.
    resumed.load_state_dict(Optimizer(PARAM_SOURCES["unnamed"](resumed_model), rule=rule).state_dict())
    resumed.load_state_dict(optimizer.state_dict())
    run_steps(model, optimizer, range(3, 6))
    run_steps(resumed_model, resumed, range(3, 6))
    assert all(map(torch.equal, model.parameters(), resumed_model.parameters()))


@pytest.mark.parametrize("is_distributed_checkpoint", [False, True])
def test_layer_types_follow_reordered_names(is_distributed_checkpoint: bool) -> None:
    model = create_language_model()
    optimizer = Optimizer(model, rule="muon")
    run_steps(model, optimizer, range(3))
    reordered_model = nn.ModuleDict(reversed(list(copy.deepcopy(model).items())))
    resumed = Optimizer(reordered_model, rule="muon")
    if is_distributed_checkpoint:
        set_optimizer_state_dict(reordered_model, resumed, copy.deepcopy(get_optimizer_state_dict(model, optimizer)))
    else:
        resumed.load_state_dict(optimizer.state_dict())
    assert parse_special_roles(resumed.describe()) == {"table.weight": "embedding", "head.weight": "head"}


def test_an_embedding_that_a_linear_layer_shares_is_a_head() -> None:
    model = create_language_model()
    model["head"].weight = model["table"].weight
    assert parse_special_roles(Optimizer(model).describe()) == {"table.weight": "head"}
