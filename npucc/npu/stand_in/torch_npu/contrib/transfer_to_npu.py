"""Importing this makes a script that was written for CUDA run on the npu device."""

import functools
import re
import sys
from collections.abc import Callable
from typing import Any

import torch

from npucc.npu import generators
from npucc.npu import module as npu
from npucc.torch_internals import device_patches

_FACTORIES = """
    arange as_tensor asarray bartlett_window blackman_window empty empty_like empty_strided eye full
    full_like hamming_window hann_window kaiser_window linspace logspace normal ones ones_like rand
    rand_like randint randint_like randn randn_like randperm scalar_tensor tensor tril_indices
    triu_indices zeros zeros_like
"""

_TAKE_A_DEVICE = [
    (torch, f"{_FACTORIES} get_autocast_dtype get_device_module is_autocast_enabled"),
    (torch.fft, "fftfreq rfftfreq"),
    (torch.Tensor, "new_empty new_empty_strided new_full new_ones new_tensor new_zeros to"),
    (torch.nn.Module, "to to_empty"),
    (torch.amp, "custom_bwd custom_fwd"),
    (torch.amp.autocast, "__init__"),
    (torch.distributed, "init_process_group new_group"),
]

_CUDA = re.compile(r"(cpu:gloo,)?(cuda(:\d+|:nccl)?|nccl)")


def _on_npu(value: Any) -> Any:
    """The value, with npu for a CUDA device and HCCL for NCCL."""
    if isinstance(value, torch.device) and value.type == "cuda":
        return torch.device("npu", value.index) if value.index is not None else torch.device("npu")
    if isinstance(value, str) and _CUDA.fullmatch(value):
        return "hccl" if "nccl" in value else value.replace("cuda", "npu")
    return value


def _redirected(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        moved = {name: _on_npu(value) for name, value in kwargs.items()}
        return function(*[_on_npu(value) for value in args], **moved)

    return call


def _redirect_loading(load: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(load)
    def call(f: Any, map_location: Any = None, *args: Any, **kwargs: Any) -> Any:
        if isinstance(map_location, dict):
            map_location = {saved: _on_npu(place) for saved, place in map_location.items()}
        return load(f, _on_npu(map_location), *args, **kwargs)

    return call


def _redirect_scaler(initialize: Callable[..., None]) -> Callable[..., None]:
    def call(self: Any, device: str = "cuda", *args: Any, **kwargs: Any) -> None:
        initialize(self, _on_npu(device), *args, **kwargs)

    return call


def _transfer(root: Any) -> None:
    device_patches.redirect_default_device(_on_npu)
    device_patches.construct_generators(lambda device="cpu": generators.class_for(_on_npu(device)))
    for owner, names in _TAKE_A_DEVICE:
        for name in names.split():
            setattr(owner, name, _redirected(getattr(owner, name)))
    root.load = _redirect_loading(root.load)
    root.amp.GradScaler.__init__ = _redirect_scaler(root.amp.GradScaler.__init__)

    npu.devices.other_names.add("cuda")
    for name in vars(npu).keys() & set(root.cuda.__all__) - {"memory", "random", "streams"}:
        setattr(root.cuda, name, getattr(npu, name))
    sys.modules["torch.cuda.amp"] = npu.amp
    root.Tensor.is_cuda = root.Tensor.is_npu
    root.Tensor.cuda = _redirected(root.Tensor.npu)
    root.nn.Module.cuda = _redirected(root.nn.Module.npu)


_transfer(torch)
