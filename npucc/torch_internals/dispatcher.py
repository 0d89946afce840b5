"""The dispatcher's state on this thread."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from npucc.torch_internals import relying_on

with relying_on("dispatcher state"):
    from torch._C import _ForceDispatchKeyGuard
    from torch._C import _is_any_autocast_enabled as is_autocast_on
    from torch.utils._python_dispatch import TorchDispatchMode
    from torch.utils._python_dispatch import _disable_current_modes as without_modes

    _keys: Any = torch._C.DispatchKey
    _INCLUDED = torch._C.DispatchKeySet(_keys.BackendSelect).add(_keys.ADInplaceOrView)
    _EXCLUDED = torch._C.DispatchKeySet(_keys.AutocastCPU).add(_keys.AutocastPrivateUse1)

__all__ = ["TorchDispatchMode", "as_at_top_level", "is_autocast_on", "without_modes"]


@contextlib.contextmanager
def as_at_top_level() -> Iterator[None]:
    """Undo what the dispatcher switched off on its way down to us, since tracing needs it all."""
    with (
        without_modes(),
        torch.inference_mode(False),
        _ForceDispatchKeyGuard(_INCLUDED, _EXCLUDED),
        torch.no_grad(),
    ):
        yield
