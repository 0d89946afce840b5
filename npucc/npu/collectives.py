"""Process groups. The device's memory is the host's, so Gloo serves both."""

import functools
import warnings
from typing import Any

import torch.distributed as dist

from npucc.npu.kernels import Kernels
from npucc.npu.memory import HostCall
from npucc.torch_internals.device_dispatch import has_kernel, ops_in
from npucc.torch_internals.device_patches import default_process_groups_to
from npucc.torch_internals.operators import OpOverload

_C10D = Kernels("c10d")


def install() -> None:
    dist.Backend.register_backend("hccl", _gloo_group, devices=["cpu", "npu"])
    default_process_groups_to(dist.Backend.GLOO)
    with warnings.catch_warnings(action="ignore"):  # that these replace torch's own kernels
        for op in ops_in("c10d"):
            if has_kernel(op, "CPU"):
                _C10D.impl(op, functools.partial(_run_on_host, op), "PrivateUse1")


def _gloo_group(store: Any, rank: int, size: int, timeout: Any) -> Any:
    return dist.ProcessGroupGloo(store, rank, size, timeout)


def _run_on_host(op: OpOverload, *args: Any) -> Any:
    call = HostCall()
    return call.to_device(call.run(op, *args))
