"""Makes torch's spare device type, PrivateUse1, into `npu`."""

import torch

from npucc.backend import backend
from npucc.dynamo.graphs import uses_npu
from npucc.dynamo.host import DEVICES
from npucc.npu import (
    autocast,
    collectives,
    dispatch,
    generators,
    graphs,
    memory,
    module,
    recurrent,
    sync_batch_norm,
)
from npucc.npu.kernels import Kernels
from npucc.runtime.errors import DeviceError
from npucc.torch_internals import device_patches
from npucc.torch_internals.device_registration import register_device

_ATEN = Kernels("aten")
_EVERY_OP = Kernels("_")


def register() -> None:
    if (other := torch.accelerator.current_accelerator(check_available=True)) is not None:
        raise DeviceError(
            f"torch has room for one accelerator, and this process already has {other}; "
            "hide that one to use npucc.npu"
        )
    module.target()
    register_device("npu", module)
    module.make_importable_as("torch.npu")
    device_patches.report_memory(module.mem_get_info)
    device_patches.keep_data_parallel_in_place()
    device_patches.print_from_host(memory.is_npu)
    device_patches.divert_default_backend(uses_npu, backend)  # Inductor has no code for the device
    DEVICES["npu"] = graphs.compile_on_host
    device_patches.construct_generators(generators.class_for)
    device_patches.trace_as_plain_generator(generators.Generator)
    device_patches.always_checkpoint_generator(module.get_rng_state)
    memory.install(_ATEN)
    dispatch.install(_ATEN, _EVERY_OP)
    autocast.install(_ATEN, _EVERY_OP)
    recurrent.install(_ATEN)
    sync_batch_norm.install(_ATEN)
    if torch.distributed.is_available():
        collectives.install()
