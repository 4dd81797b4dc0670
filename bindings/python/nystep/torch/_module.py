"""The parameter group of a `torch.nn.Module`, with what the types of its layers imply."""

from torch import Tensor, nn

from nystep.torch._groups import KINDS, SPARSE, Group


def create_module_groups(module: nn.Module) -> list[Group]:
    """Returns one group with the named parameters of `module` and their `KINDS`, or none if it has no parameter."""
    named_params = list(module.named_parameters())
    kinds = _classify_weights(module)
    group = {"params": named_params, KINDS: [kinds.get(param, "") for _, param in named_params]}
    return [group] if named_params else []


def describe_group(group: Group, module: nn.Module) -> Group:
    """Returns `group` with the names and `KINDS` that its unnamed parameters have in `module`."""
    params = [group["params"]] if isinstance(group["params"], Tensor) else list(group["params"])
    if not all(isinstance(param, Tensor) for param in params):
        return group | {"params": params}
    names: dict[Tensor, str] = {param: name for name, param in module.named_parameters()}
    kinds = _classify_weights(module)
    for index, param in enumerate(params):
        if param not in names:
            raise ValueError(f"parameter {index} of a group, of shape {tuple(param.shape)}, is not in module")
    metadata = {"param_names": [names[param] for param in params], KINDS: [kinds.get(param, "") for param in params]}
    return metadata | group | {"params": params}


def _classify_weights(module: nn.Module) -> dict[Tensor, str]:
    layers = list(module.modules())

    def list_weights(*layer_types: type[nn.Module]) -> list[Tensor]:
        return [weight for layer in layers if isinstance(layer, layer_types) for weight in _list_own_weight(layer)]

    kinds = dict.fromkeys(list_weights(nn.Conv1d, nn.ConvTranspose1d), "convolution")
    kinds |= dict.fromkeys(list_weights(nn.Embedding, nn.EmbeddingBag), "embedding")
    tied = {weight: "head" for weight in list_weights(nn.Linear) if kinds.get(weight) == "embedding"}
    sparse_layers = (layer for layer in layers if isinstance(layer, nn.Embedding | nn.EmbeddingBag) and layer.sparse)
    kinds |= {weight: SPARSE for layer in sparse_layers for weight in _list_own_weight(layer)} | tied
    # A wrapper, such as DistributedDataParallel, does not forward this method of a Transformers model.
    for layer in layers:
        if hasattr(type(layer), "get_output_embeddings"):
            head = layer.get_output_embeddings()  # type: ignore[operator]
            if isinstance(head, nn.Module):
                kinds |= dict.fromkeys(_list_own_weight(head), "head")
    return kinds


def _list_own_weight(layer: nn.Module) -> list[Tensor]:
    """Empty if `layer.weight` is computed, as under a parametrization, whose evaluation may have side effects."""
    return [param for name, param in layer.named_parameters(recurse=False) if name == "weight"]
