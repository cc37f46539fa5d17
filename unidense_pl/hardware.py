"""What this machine computes on, and in which precision."""

import re
from collections.abc import Sequence

import torch
from torch import Tensor

from unidense_pl.errors import UserError

Device = str | torch.device | None


def best_device() -> torch.device:
    gpus = usable_gpus()
    return torch.device("cuda", gpus[0]) if gpus else torch.device("cpu")


def usable_gpus() -> list[int]:
    """The indices of those that the installed torch has kernels for."""
    if not torch.cuda.is_available():
        return []
    return [index for index in range(torch.cuda.device_count()) if _has_kernels(index)]


def _has_kernels(index: int) -> bool:
    """Machine code (`sm_`) serves later minor versions of its GPU, and PTX (`compute_`) all later GPUs."""
    if torch.version.hip:
        return True
    major, minor = torch.cuda.get_device_capability(index)
    for form, number in re.findall(r"(sm|compute)_(\d+)", " ".join(torch.cuda.get_arch_list())):
        built = divmod(int(number), 10)
        if built <= (major, minor) and (form == "compute" or built[0] == major):
            return True
    return False


def chosen_device(name: Device) -> torch.device:
    """The user's choice, or else the best."""
    if name in (None, "auto"):
        return best_device()
    if not re.fullmatch(r"cpu|mps|cuda(:[1-9]?\d)?", str(name)):
        raise UserError(f"the device is {str(name)!r}, and must be cpu, cuda, cuda:NUMBER or mps.")
    device = torch.device(str(name))
    if device.type == "mps" and not torch.backends.mps.is_available():
        raise UserError("this torch finds no Apple GPU (mps) here. Use --device cpu.")
    if device.type != "cuda":
        return device
    gpus = usable_gpus()
    if not gpus or device.index not in (None, *gpus):
        usable = ", ".join(["cpu", *(f"cuda:{index}" for index in gpus)])
        raise UserError(f"{device} is not there, or torch {torch.__version__} has no kernels for it. Use {usable}.")
    return best_device() if device.index is None else device


def has_bf16(device: torch.device) -> bool:
    """Whether bf16 is native. Emulated, it is several times slower than fp32."""
    if device.type == "cuda":
        return bool(torch.version.hip) or torch.cuda.get_device_capability(device)[0] >= 8
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


def best_precision(device: torch.device) -> torch.autocast:
    return torch.autocast(device.type, torch.bfloat16, enabled=has_bf16(device))


def full_precision(device: torch.device) -> torch.autocast:
    return torch.autocast(device.type, enabled=False)


def is_exporting() -> bool:
    """In torch 2.11, torch's own is true inside `torch.compile` too."""
    return torch.compiler.is_exporting() and not torch.compiler.is_dynamo_compiling()


def in_float64(tensor: Tensor) -> Tensor:
    """Apple's GPUs have no such type, so there the result is on the CPU."""
    return (tensor.cpu() if tensor.is_mps else tensor).double()


def numbers_beside(like: Tensor, numbers: Sequence[float]) -> Tensor:
    """What `like.new_tensor(numbers)` gives, without its wait for all the work that a GPU has queued."""
    # Only CUDA promises to have read the host's copy by the time that this returns.
    return torch.tensor(numbers, dtype=like.dtype).to(like.device, non_blocking=like.is_cuda)
