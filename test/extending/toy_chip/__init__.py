"""A third back end, from outside npucc: a small scratchpad chip that a NumPy interpreter runs."""

from npucc.passes.backend import register_backend
from npucc.runtime.executors import register_executor

from .backend import ToyBackend
from .executor import ToyExecutor

register_backend(ToyBackend())
register_executor("toy", ToyExecutor)
