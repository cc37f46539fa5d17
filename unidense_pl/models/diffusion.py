"""Stable Diffusion's parts from the hub, from a folder, or as empty shells."""

import json
import warnings
from pathlib import Path
from typing import Any

from torch import nn

from unidense_pl.errors import UserError, first_line
from unidense_pl.models.convolution import Residual, Upsampler

SD15 = "stable-diffusion-v1-5/stable-diffusion-v1-5"


def load_part(class_name: str, source: str, subfolder: str | None, config: dict[str, Any] | None) -> Any:
    """The pretrained `diffusers` model, or with a `config` one that waits for a checkpoint's weights."""
    import diffusers  # takes seconds, which users of the ViT should not pay

    model_class = getattr(diffusers, class_name)
    if config is not None:
        return model_class.from_config(config)
    try:
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            model, report = model_class.from_pretrained(
                str(Path(source).expanduser()) if source.startswith("~") else source,
                subfolder=subfolder,
                use_safetensors=True,
                output_loading_info=True,
            )
        if report["missing_keys"]:  # diffusers would leave them random
            raise ValueError(f"it lacks {sorted(report['missing_keys'])[0]}")
    except Exception as error:  # a download that breaks off raises the HTTP library's own errors
        raise UserError(
            f"cannot load the {subfolder or 'VAE'} weights of {source!r} ({first_line(error)}). "
            f"On a machine with a network, run `hf download {SD15} unet/config.json vae/config.json "
            "{unet,vae}/diffusion_pytorch_model.safetensors --local-dir sd15`, then pass "
            "`--model.backbone.source sd15`. `--config small.yaml` runs without Stable Diffusion."
        ) from error
    return model


def streamline(module: nn.Module) -> None:
    """Put our own residual blocks and upsamplers in the place of diffusers', with the same weights and names."""
    for name, child in module.named_children():
        if ours := {"ResnetBlock2D": Residual, "Upsample2D": Upsampler}.get(type(child).__name__):
            module.add_module(name, ours(child))
        else:
            streamline(child)


def config_of(model: Any) -> dict[str, Any]:
    return {key: value for key, value in json.loads(model.to_json_string()).items() if not key.startswith("_")}
