"""What this machine computes on, and in which precision."""

from collections.abc import Sequence

import torch
from torch import Tensor


def best_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def has_bf16(device: torch.device) -> bool:
    """Whether bf16 is native. Emulated, it is several times slower than fp32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


def best_precision(device: torch.device) -> torch.autocast:
    return torch.autocast(device.type, torch.bfloat16, enabled=has_bf16(device))


def full_precision(device: torch.device) -> torch.autocast:
    return torch.autocast(device.type, enabled=False)


def numbers_beside(like: Tensor, numbers: Sequence[float]) -> Tensor:
    """What `like.new_tensor(numbers)` gives, without its wait for all the work that a GPU has queued."""
    return torch.tensor(numbers, dtype=like.dtype).to(like.device, non_blocking=True)
