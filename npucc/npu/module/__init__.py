"""`torch.npu`: what torch and scripts ask of a device's module. Every op is synchronous."""

import sys
from functools import partial
from types import SimpleNamespace

import torch

from npucc.npu import generators
from npucc.npu.module import amp, devices, memory, random, streams
from npucc.npu.module.devices import *  # noqa: F403
from npucc.npu.module.memory import *  # noqa: F403
from npucc.npu.module.random import *  # noqa: F403
from npucc.npu.module.streams import *  # noqa: F403

_initialized = True  # else torch.utils.checkpoint would not save the generator's state

default_generator = generators.default
default_generators = (default_generator,)

config = SimpleNamespace(allow_internal_format=False)
matmul = SimpleNamespace(allow_hf32=False)
conv = SimpleNamespace(allow_hf32=False)

is_autocast_enabled = partial(torch.is_autocast_enabled, "npu")
set_autocast_enabled = partial(torch.set_autocast_enabled, "npu")
get_autocast_dtype = partial(torch.get_autocast_dtype, "npu")
set_autocast_dtype = partial(torch.set_autocast_dtype, "npu")


def make_importable_as(name: str) -> None:
    """Serve `import name` and `import name.amp` with these very modules."""
    sys.modules[name] = sys.modules[__name__]
    for part in (amp, devices, memory, random, streams):
        sys.modules[name + part.__name__.removeprefix(__name__)] = part


def _is_in_bad_fork() -> bool:
    return False


def get_amp_supported_dtype() -> list[torch.dtype]:
    return [torch.float16, torch.bfloat16]


def set_option(options: dict[str, str]) -> None:
    """These tune Huawei's own compiler, which the device does not use."""


def set_compile_mode(jit_compile: bool = False) -> None:
    """Every op is compiled for its shapes in either mode."""


def use_compatible_impl(enabled: bool) -> None:
    """Every op follows torch's own semantics either way."""
