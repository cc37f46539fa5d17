"""What of the shared network a task may tune: all of it as in the paper, or less, as in methods to compare with."""

from typing import Literal

from torch import nn

from unidense_pl.adaptation.loop import bind
from unidense_pl.errors import UserError
from unidense_pl.models.network import UniDense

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
        try:
            from peft import LoraConfig, inject_adapter_in_model
        except ImportError as error:
            raise UserError("LoRA needs peft. Run `pip install peft`.") from error
        layers = (name for name, layer in twin.named_modules() if isinstance(layer, nn.Linear))
        targets = [name for name in layers if name.startswith("backbone.") and trainable[f"{name}.weight"]]
        inject_adapter_in_model(LoraConfig(r=LORA_RANK, lora_alpha=2 * LORA_RANK, target_modules=targets), twin)
    return twin
