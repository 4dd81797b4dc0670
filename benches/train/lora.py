"""Low-rank adapters (Hu et al., 2021)."""

from torch import Tensor, nn


class LoraLayer(nn.Module):
    """A frozen layer whose weight is (inputs, outputs), plus a trained product that starts at zero."""

    def __init__(self, layer: nn.Module, rank: int) -> None:
        super().__init__()
        input_count, output_count = layer.get_parameter("weight").shape
        self.layer = layer
        self.lora_a = nn.Linear(input_count, rank, bias=False)
        self.lora_b = nn.Linear(rank, output_count, bias=False)
        nn.init.zeros_(self.lora_b.weight)

    def forward(self, inputs: Tensor) -> Tensor:
        outputs: Tensor = self.layer(inputs) + self.lora_b(self.lora_a(inputs))
        return outputs


def add_lora_factors(model: nn.Module, layer_type: type[nn.Module], rank: int) -> None:
    """Freezes `model`, and wraps each of its layers of `layer_type`."""
    model.requires_grad_(False)
    for name, layer in list(model.named_modules()):
        if isinstance(layer, layer_type):
            model.set_submodule(name, LoraLayer(layer, rank))
