"""What of the shared network a task may tune: all of it as in the paper, or less, as in methods to compare with."""

from typing import Any, Literal

from torch import Tensor, nn

from unidense_pl.adaptation.loop import bind
from unidense_pl.errors import UserError
from unidense_pl.models.network import UniDense
from unidense_pl.moe.experts import GroupedLinear

Rest = Literal["all", "biases", "lora"]
LORA_RANK = 8


def opened(network: UniDense, rest: Rest) -> UniDense:
    """`network`, or a twin that shares its weights and in which only `rest` is trainable."""
    if rest == "all":
        return network
    trainable = {name: p.requires_grad for name, p in network.named_parameters()}
    parameters = {
        name: nn.Parameter(p.detach(), trainable[name] and rest == "biases" and name.endswith(".bias"))
        for name, p in network.named_parameters()
    }
    twin = bind(network, parameters)
    if rest == "lora":
        _add_lora(twin.backbone, {name.removeprefix("backbone.") for name in trainable if not trainable[name]})
    return twin


class _Stacked(nn.Module):
    """Experts as one tall linear layer, which peft can wrap."""

    def __init__(self, experts: GroupedLinear) -> None:
        super().__init__()
        tall = experts.weight.flatten(0, 1)
        self.shape = experts.weight.shape
        self.bias = experts.bias
        self.linear: Any = nn.Linear(tall.shape[1], len(tall), bias=False, device="meta")
        self.linear.weight = nn.Parameter(tall, requires_grad=False)

    @property
    def weight(self) -> Tensor:
        return (self.linear.weight + self.linear.get_delta_weight("default")).view(self.shape)


def _add_lora(backbone: nn.Module, frozen: set[str]) -> None:
    try:
        from peft import LoraConfig, inject_adapter_in_model
    except ImportError as error:
        raise UserError("LoRA needs peft. Run `pip install peft`.") from error
    for name, layer in list(backbone.named_modules()):
        if isinstance(layer, GroupedLinear):
            backbone.set_submodule(name, _Stacked(layer))
    layers = (name for name, layer in backbone.named_modules() if isinstance(layer, nn.Linear))
    targets = [name for name in layers if f"{name}.weight" not in frozen]
    inject_adapter_in_model(LoraConfig(r=LORA_RANK, lora_alpha=2 * LORA_RANK, target_modules=targets), backbone)
