"""Keeps autograd off threads of its own, which abort if they need Python as it shuts down."""

from typing import Any

import torch

from npucc.torch_internals import relying_on

with relying_on("autograd engine"):
    from torch._C import _ImperativeEngine


class _Engine(_ImperativeEngine):
    """Runs each backward pass on the thread that asked for it, as torch does for the CPU."""

    def run_backward(self, *args: Any, **kwargs: Any) -> Any:
        with torch.autograd.set_multithreading_enabled(False):  # each thread has its own setting
            return super().run_backward(*args, **kwargs)


def install() -> None:
    """Call this before the device exists.

    The first backward pass starts a thread for each device that there is by then. With none, forked
    children can still use autograd.
    """
    with torch.inference_mode(False), torch.enable_grad():
        torch.zeros((), device="cpu", requires_grad=True).backward()
    torch.autograd.Variable._execution_engine = _Engine()
