"""From torch's FX graphs to MLIR's torch dialect."""

from npucc.capture.captured import Captured
from npucc.capture.decompositions import functionalize
from npucc.capture.sizes import SizeSource

__all__ = ["Captured", "SizeSource", "functionalize"]
