"""Small models, and ways to run the real command line."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import timm
import torch
from lightning.pytorch import Trainer
from safetensors.torch import save_file

from unidense_pl.checkpoints import read_checkpoint
from unidense_pl.cli.main import main
from unidense_pl.data.batches import read_views

ROOT = Path(__file__).parent.parent
SHARED = ROOT.parent / "shared"
REAL_VAE = "stabilityai/sd-vae-ft-mse"
COMMAND = [sys.executable, "-m", "unidense_pl"]
needs_shared = pytest.mark.skipif(
    not (SHARED / "data").is_dir(), reason="the reference data is not beside the checkout"
)


def cli(*arguments):
    main([str(argument) for argument in arguments])


def refusal(*arguments):
    """The message of a command that has to fail."""
    with pytest.raises(SystemExit) as stop:
        cli(*arguments)
    assert isinstance(stop.value.code, str) and stop.value.code.startswith("error: "), stop.value.code
    assert not any(noise in stop.value.code for noise in ("Traceback", "Namespace(", "Subtypes")), stop.value.code
    return stop.value.code


def spawn(*arguments, command=COMMAND, **options):
    words = [str(word) for word in (*command, *arguments)]
    return subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options)


def finish(process, timeout=300):
    try:
        output, _ = process.communicate(timeout=timeout)
    finally:
        process.kill()
    assert process.returncode == 0, output
    return output


def weights(path):
    return read_checkpoint(Path(path))["state_dict"]


def scores(runs):
    (path,) = Path(runs).rglob("scores.json")
    return json.loads(path.read_text())


def all_stages(*options, pretrain=()):
    cli("fit", "--config", "pretrain.yaml", *options, *pretrain)
    cli("fit", "--config", "meta.yaml", *options)
    cli("test", *options)


def logged(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def changed(before, after):
    return {name for name in before if not torch.equal(before[name], after[name])}


def snapshot(module):
    return {name: tensor.clone() for name, tensor in module.state_dict().items()}


def relative_error(value, reference):
    return float((value - reference).detach().norm() / reference.detach().norm())


def save_tiny_vit(folder, **extra):
    sizes = {"img_size": 32, "patch_size": 8, "embed_dim": 32, "depth": 2, "num_heads": 2, **extra}
    torch.manual_seed(0)
    model = timm.create_model("vit_tiny_patch16_224", num_classes=0, **sizes)
    for parameter in model.blocks.parameters():  # large enough for the choice of expert to matter
        parameter.data += 0.1 * torch.randn_like(parameter)
    folder.mkdir()
    save_file(model.state_dict(), folder / "model.safetensors")
    config = {"architecture": "vit_tiny_patch16_224", "num_classes": 0, "model_args": sizes}
    (folder / "config.json").write_text(json.dumps(config | {"pretrained_cfg": {"num_classes": 0}}))
    return f"local-dir:{folder}"


def save_diffusion(folder, real_vae=False, **unet):
    """A folder laid out like Stable Diffusion's, with a random UNet."""
    from diffusers import AutoencoderKL, UNet2DConditionModel

    torch.manual_seed(0)
    narrow = {"block_out_channels": (32, 32, 64, 64), "cross_attention_dim": 16, "attention_head_dim": 2}
    narrow["norm_num_groups"] = 2  # with one or two values in a group, the norm would magnify rounding errors
    UNet2DConditionModel(**(unet or narrow)).save_pretrained(folder / "unet")
    if real_vae:
        vae = AutoencoderKL.from_pretrained(REAL_VAE)
    else:
        vae = AutoencoderKL(
            down_block_types=["DownEncoderBlock2D"] * 4,
            up_block_types=["UpDecoderBlock2D"] * 4,
            block_out_channels=[8] * 4,
            norm_num_groups=2,
        )
    vae.save_pretrained(folder / "vae")
    return str(folder)


def read(data, request):
    return read_views({"train": data.open("train")}, data.size, request)


def fit(module, data, steps=1, **options):
    """Returns the gradients that the last step applied."""
    gradients = {}
    module.on_before_optimizer_step = lambda _: gradients.update(
        {name: p.grad.clone() for name, p in module.named_parameters() if p.grad is not None}
    )
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    Trainer(accelerator="cpu", max_steps=steps, limit_val_batches=0, **quiet, **options).fit(module, datamodule=data)
    return gradients
