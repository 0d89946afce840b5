"""Error and gamma functions. No target has instructions for them, so they are expanded at once."""

from collections.abc import Callable

from npucc.dialects.scalar import Scalar
from npucc.passes.lowering.array import Array
from npucc.passes.lowering.registry import Out, elementwise, lowering
from npucc.passes.math import error_functions, gamma

_FUNCTIONS: dict[str, Callable[[Scalar], Scalar]] = {
    "erfc": error_functions.erfc,
    "erfinv": error_functions.erfinv,
    "special_erfcx": error_functions.erfcx,
    "special_log_ndtr": error_functions.log_ndtr,
    "lgamma": gamma.lgamma,
    "digamma": gamma.digamma,
}

for _name, _function in _FUNCTIONS.items():
    elementwise(_name)(lambda x, function=_function: Array.of(x.shape, function(x.value)))


@lowering("polygamma")
def polygamma(out: Out, order: int, x: Array) -> Array:
    return Array.of(x.shape, (gamma.digamma, gamma.trigamma)[order](x.cast(out.dtype).value))
