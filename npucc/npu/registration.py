"""Makes torch's spare device type, PrivateUse1, into `npu`."""

import torch
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from npucc.npu import (
    accelerator,
    autocast,
    backward,
    dispatch,
    guard,
    memory,
    module,
    recurrent,
    sync_batch_norm,
)
from npucc.runtime.errors import DeviceError

# Registrations last as long as their library.
_ATEN = torch.library.Library("aten", "IMPL")
_EVERY_OP = torch.library.Library("_", "IMPL")


def register() -> None:
    if (other := torch.accelerator.current_accelerator(check_available=True)) is not None:
        raise DeviceError(
            f"torch has room for one accelerator, and this process already has {other}; "
            "hide that one to use npucc.npu"
        )
    module.target()
    backward.install()
    _setup_privateuseone_for_python_backend("npu", backend_module=module)
    guard.make_native()
    accelerator.install(_ATEN)
    memory.install(_ATEN)
    dispatch.install(_ATEN, _EVERY_OP)
    autocast.install(_ATEN, _EVERY_OP)
    recurrent.install(_ATEN)
    sync_batch_norm.install(_ATEN)
