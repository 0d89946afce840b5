"""npucc's stand-in for `torchair`, which is how torch_npu scripts ask for graph mode."""

from collections.abc import Callable
from typing import Any

from npucc.backend import backend

from .configs.compiler_config import CompilerConfig


def get_npu_backend(
    *, compiler_config: CompilerConfig | None = None, custom_decompositions: Any = None
) -> Callable[..., Any]:
    """The backend for `torch.compile`, which is npucc whatever the settings."""
    return backend


def patch_for_hcom() -> None:
    """Collectives need no preparation to be in a graph."""


def __getattr__(name: str) -> Any:
    raise AttributeError(f"npucc's stand-in for torchair has no {name!r}")
