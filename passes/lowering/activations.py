"""Activation functions and their gradients. Rarer ones come from torch's decompositions."""

import math

from npucc.passes.lowering.array import Array, Operand, apply, where
from npucc.passes.lowering.registry import elementwise

# tanh's approximation of GELU is `x * sigmoid(x * (_LINEAR + _CUBIC * x * x))`.
_LINEAR = 2 * math.sqrt(2 / math.pi)
_CUBIC = _LINEAR * 0.044715

elementwise("relu")(lambda x: x.maximum(0))
elementwise("leaky_relu", rounds_numbers=False)(lambda x, slope: where(x > 0, x, x * slope))
elementwise("silu")(lambda x: x / (1 + (-x).exp()))
elementwise("threshold_backward", rounds_numbers=False)(
    lambda grad, x, threshold: where(x <= threshold, 0, grad)
)
elementwise("sigmoid_backward")(lambda grad, y: grad * (1 - y) * y)
elementwise("tanh_backward")(lambda grad, y: grad * (1 - y * y))


@elementwise("sigmoid")
def sigmoid(x: Array) -> Array:
    return 1 / (1 + (-x).exp())


@elementwise("softplus", rounds_numbers=False)
def softplus(x: Array, beta: Operand, threshold: Operand) -> Array:
    return where(x * beta > threshold, x, (x * beta).exp().log1p() / beta)


@elementwise("gelu")
def gelu(x: Array, approximate: str) -> Array:
    if approximate == "tanh":
        return x / (1 + (x * (-_LINEAR - _CUBIC * (x * x))).exp())
    return x * _normal_cdf(x)


@elementwise("gelu_backward")
def gelu_backward(grad: Array, x: Array, approximate: str) -> Array:
    if approximate == "tanh":
        gate = sigmoid(x * (_LINEAR + _CUBIC * (x * x)))
        return grad * gate * (1 + x * (1 - gate) * (_LINEAR + 3 * _CUBIC * (x * x)))
    density = (x * x * -0.5).exp() * (1 / math.sqrt(2 * math.pi))
    return grad * (_normal_cdf(x) + x * density)


def _normal_cdf(x: Array) -> Array:
    return apply("erf", x * math.sqrt(0.5)) * 0.5 + 0.5
