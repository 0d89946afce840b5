"""What torch asks of any accelerator, even on behalf of CPU code, that Python cannot register."""

import importlib
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from npucc.backend import backend, uses_npu
from npucc.npu import module
from npucc.npu.memory import is_npu


def install(library: torch.library.Library) -> None:
    native: Any = torch._C
    native._accelerator_synchronizeDevice = module.synchronize
    native._accelerator_isAllocatorInitialized = lambda: False  # so its statistics are empty

    # The host is the device, so any memory is as good as pinned.
    library.impl("_pin_memory", lambda x, device=None: x.clone(), "CPU")

    # With one device there is nothing to scatter, and torch could only scatter to CUDA.
    parallel: Any = importlib.import_module("torch.nn.parallel.data_parallel")
    parallel._get_available_device_type = lambda: None

    _print_from_host()
    _compile_with_npucc()


def _compile_with_npucc() -> None:
    """Inductor has no code generator for the device, so npucc takes its place for npu graphs."""
    inductor: Any = torch._TorchCompileInductorWrapper
    compile_with_inductor = inductor.__call__

    def compile_graph(self: Any, graph: GraphModule, inputs: list[Any], **options: Any) -> Any:
        if uses_npu(graph):
            return backend(graph, inputs)
        return compile_with_inductor(self, graph, inputs, **options)

    inductor.__call__ = compile_graph


def _print_from_host() -> None:
    """torch formats a tensor with a dozen ops on its device, some of them in float64."""
    printer: Any = torch._tensor_str
    format_values = printer._tensor_str

    def format_on_host(tensor: Tensor, indent: int) -> str:
        return format_values(tensor.cpu() if is_npu(tensor) else tensor, indent)

    printer._tensor_str = format_on_host
