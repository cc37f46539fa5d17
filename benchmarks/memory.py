"""An estimate of each stage's GPU memory at the paper's size, from activations measured on the CPU.

    python benchmarks/memory.py

It runs one and then two 256-pixel images forward and backward through the full-size network, with random weights and
in fp32, and follows every tensor. Under bf16 autocast no activation is larger, so the figures err on the high side.
To that it adds what is known exactly: weights, their bf16 casts, gradients and optimizer state. It leaves out the CUDA
context, convolution workspaces and fragmentation.
"""

import weakref
from typing import Any

import torch
from diffusers import AutoencoderKL, UNet2DConditionModel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from unidense_pl.cli.configs import read_config
from unidense_pl.models.diffusion import config_of
from unidense_pl.models.heads import VAEDecoderHead
from unidense_pl.models.network import UniDense
from unidense_pl.models.unet import MoEUNetBackbone
from unidense_pl.moe.router import RouterSet

GIB = 2**30


class PeakBytes(TorchDispatchMode):
    """The most bytes alive at once in tensors that were made inside it."""

    def __init__(self) -> None:
        super().__init__()
        self.alive = self.peak = 0

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        known = {id(t.untyped_storage()) for t in tree_leaves((args, kwargs)) if isinstance(t, torch.Tensor)}
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor) and id(storage := tensor.untyped_storage()) not in known:
                known.add(id(storage))
                self._add(storage.nbytes())
                weakref.finalize(storage, self._add, -storage.nbytes())
        return result

    def _add(self, size: int) -> None:
        self.alive += size
        self.peak = max(self.peak, self.alive)


def full_size_network() -> UniDense:
    with torch.device("meta"):
        unet = config_of(UNet2DConditionModel(sample_size=64, cross_attention_dim=768, attention_head_dim=8))
    vae = dict(AutoencoderKL.load_config("stabilityai/sd-vae-ft-mse"))
    backbone = MoEUNetBackbone(blueprint={"unet": unet, "vae": vae})
    return UniDense(backbone, VAEDecoderHead(backbone, blueprint=vae))


def activations(network: UniDense, images: int) -> float:
    routers = RouterSet(network.backbone.gates, noisy=True)
    readout = network.head.readout(12)
    with PeakBytes() as meter:
        readout(network(network.encode(torch.rand(images, 3, 256, 256)), routers())[0]).abs().mean().backward()
    return meter.peak / GIB


def main() -> None:
    network = full_size_network()
    trained = [parameter for parameter in network.parameters() if parameter.requires_grad]
    for parameter in trained:
        parameter.grad = torch.zeros_like(parameter)
    weights, tuned = (sum(p.nbytes for p in part) / GIB for part in (network.parameters(), trained))
    print(f"weights {weights:.2f} GiB, of which trained {tuned:.2f}")
    # Beside weights and casts, in copies of the trained weights. Stage 1: gradients, two moments, and the buckets that
    # DDP builds anew in its second step. Stage 3: the tuned copy, its gradients and two moments.
    copies = {"stage 1": 4, "stage 2": 0, "stage 3": 4}
    small = read_config("24gb.yaml")
    for name, recompute, most in (("80 GB", False, 16), ("24 GB", True, small["data"]["micro_batch"])):
        network.recompute_activations(recompute)
        one = activations(network, 1)
        two = activations(network, 2)
        print(f"{name}: activations {one:.2f} GiB for one image, {two:.2f} for two")
        for stage, images in (("stage 1", most), ("stage 2", max(4, min(10, most))), ("stage 3", min(10, most))):
            passing = one + (images - 1) * max(two - one, 0) if images <= 2 else images * two / 2
            print(f"  {stage}, {images} images a pass: {1.5 * weights + copies[stage] * tuned + passing:.1f} GiB")


if __name__ == "__main__":
    main()
