"""From the torch dialect to a plan. Each front door drives these steps for itself."""

from npucc.compiler.driver import compile_graph, import_graph, optimize, sizes_of, with_shapes_of
from npucc.compiler.planning import buffer_of

__all__ = ["buffer_of", "compile_graph", "import_graph", "optimize", "sizes_of", "with_shapes_of"]
