"""What torch asks of any accelerator, even on behalf of CPU code, that Python cannot register."""

import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from npucc.torch_internals import relying_on


def _replace(owner: Any, name: str, replacement: Callable[..., Any]) -> Any:
    """Returns what was there, which must exist."""
    with relying_on(name):
        original = getattr(owner, name)
    setattr(owner, name, replacement)
    return original


def report_memory(free_and_total: Callable[[], tuple[int, int]]) -> None:
    """`torch.accelerator` would ask an allocator, which a Python device cannot have."""
    _replace(torch._C, "_accelerator_isAllocatorInitialized", lambda: False)  # no statistics
    _replace(torch._C, "_accelerator_getMemoryInfo", lambda index: free_and_total())


def keep_data_parallel_in_place() -> None:
    """With one device there is nothing to scatter, and torch could only scatter to CUDA."""
    parallel = importlib.import_module("torch.nn.parallel.data_parallel")
    _replace(parallel, "_get_available_device_type", lambda: None)


def divert_default_backend(
    wanted: Callable[[GraphModule], bool], backend: Callable[[GraphModule, list[Any]], Any]
) -> None:
    """Let another backend take Inductor's place for some graphs."""

    def compile_graph(self: Any, graph: GraphModule, inputs: list[Any], **options: Any) -> Any:
        if wanted(graph):
            return backend(graph, inputs)
        return compile_with_inductor(self, graph, inputs, **options)

    with relying_on("default backend"):
        inductor = torch._TorchCompileInductorWrapper
    compile_with_inductor = _replace(inductor, "__call__", compile_graph)


def print_from_host(wanted: Callable[[Tensor], bool]) -> None:
    """torch formats a tensor with a dozen ops on its device, some of them in float64."""

    def format_on_host(tensor: Tensor, indent: int) -> str:
        return format_values(tensor.cpu() if wanted(tensor) else tensor, indent)

    format_values = _replace(torch._tensor_str, "_tensor_str", format_on_host)


def construct_generators(choose_class: Callable[..., type | None]) -> None:
    """Let `torch.Generator(device)` give a subclass. Only its metaclass can be changed."""

    def construct_any(cls: type, /, *args: Any, **kwargs: Any) -> Any:
        if cls is torch.Generator and (chosen := choose_class(*args, **kwargs)):
            return construct(chosen)
        return construct(cls, *args, **kwargs)

    construct = _replace(type(torch.Generator), "__call__", construct_any)


def trace_as_plain_generator(subclass: type) -> None:
    """Dynamo leaves calls with a generator to eager, but takes a subclass for an opaque object."""
    with relying_on("opaque objects in Dynamo"):
        variables = importlib.import_module("torch._dynamo.variables.script_object")
        is_renamed = torch.__version__ >= "2.14"
        opaque = getattr(
            variables, "CustomClassObjectVariable" if is_renamed else "TorchScriptObjectVariable"
        )

    def is_other_opaque_class(kind: type) -> bool:
        return kind is not subclass and is_opaque_class(kind)

    is_opaque_class = _replace(opaque, "is_matching_cls", staticmethod(is_other_opaque_class))


def default_process_groups_to(default: str) -> None:
    """A group that names no backend would serve the accelerator alone, and not the CPU."""

    def configure_with_default(self: Any, backend: Any) -> None:
        configure(self, default if backend == torch.distributed.Backend.UNDEFINED else backend)

    configure = _replace(torch.distributed.BackendConfig, "__init__", configure_with_default)


def redirect_default_device(redirect: Callable[[Any], Any]) -> None:
    """For `set_default_device` and `with torch.device(...)`. Call before wrapping factories."""
    with relying_on("default device"):
        from torch.utils._device import DeviceContext, _device_constructors

    _device_constructors()  # remembers the factories by identity, as it finds them first

    def initialize_redirected(self: Any, device: Any) -> None:
        initialize(self, redirect(device))

    initialize = _replace(DeviceContext, "__init__", initialize_redirected)


def always_checkpoint_generator(get_state: Callable[[], Tensor]) -> None:
    """torch saves the generators of the positional tensors' devices, but a closure may use ours."""

    def get_states_or_ours(*args: Any) -> tuple[list[int], list[Tensor]]:
        devices, states = get_states(*args)
        return (devices, states) if devices else ([0], [get_state()])

    checkpoint = importlib.import_module("torch.utils.checkpoint")
    get_states = _replace(checkpoint, "get_device_states", get_states_or_ours)
