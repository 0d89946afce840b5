"""tanh and erf. In f32 each is one ratio of polynomials, which costs less than an exp."""

from collections.abc import Sequence

from npucc.dialects.scalar import Scalar, apply, select
from npucc.passes.math.exponential import exp_at_most_zero
from npucc.passes.math.floats import clamp, polynomial

# fmt: off
# tanh(x) / x in x^2, for |x| <= 8.7
_TANH_ABOVE = (1, 0.13403215, 0.0035219386, 2.1043757e-05, 1.3962078e-08)
_TANH_BELOW = (1, 0.46736538, 0.025977224, 0.00033287567, 8.0238925e-07)

# erf(x) / x in x^2, for |x| <= 3.85
_ERF_ABOVE = (1.1283792, 0.185359, 0.050962467, 0.0034102956, 0.00022845011)
_ERF_BELOW = (1, 0.497603, 0.11103508, 0.014076227, 0.0010170613, 2.3451503e-05, -1.1709953e-07)

# log((1 - erf(x)) / (1 + erf(x))) / x in x^2, weighted for the error of erf. It falls for ever.
_ERF_ODDS = (
    -2.25675941, -0.205530964, 0.000368770056, 0.0012514363, -0.000179423849, 1.19711106e-05,
    -3.17900838e-07,
)

# erf(x) / x in x^2, for |x| <= 1
_ERF_NEAR_ZERO = (
    1.1283791670955126, -0.3761263890318352, 0.11283791670944184, -0.026866170643111385,
    0.005223977606117826, -0.0008548325929284036, 0.00012055293576014656, -1.4924712285607716e-05,
    1.64471313778742e-06, -1.6206312353179437e-07, 1.3710974665985524e-08, -7.779458451813255e-10,
)

# (1 - erf(x)) exp(x^2) in (x - 3) / (x + 3), for 1 <= x <= 6
_ERF_TAIL = (
    0.17900115118139, -0.3262335600431625, 0.2456038017078107, -0.15011593654569264,
    0.07166583743979663, -0.02439248997586814, 0.004269232685058233, 0.0007083053828671233,
    -0.0005950005173505375, 5.021778328835837e-05, 7.16231380614846e-05, -6.441551074545888e-06,
    -6.579579172402113e-06,
)
# fmt: on


def single_tanh(x: Scalar) -> Scalar:
    return _saturating_ratio(x, _TANH_ABOVE, _TANH_BELOW, limit=8.7)


def single_erf(x: Scalar) -> Scalar:
    return _saturating_ratio(x, _ERF_ABOVE, _ERF_BELOW, limit=3.85)


def erf_odds(x: Scalar, scale: float) -> Scalar:
    """The `r` for which `(1 + erf(scale * x)) / 2` is `1 / (1 + r)`, by way of an exp."""
    coefficients = [c * scale ** (2 * power + 1) for power, c in enumerate(_ERF_ODDS)]
    return apply("exp", x * polynomial(x * x, coefficients))


def double_tanh(x: Scalar) -> Scalar:
    growth = apply("expm1", apply("min", abs(x), 20) * 2)
    return apply("copysign", growth / (growth + 2), x)


def double_erf(x: Scalar) -> Scalar:
    size = apply("min", abs(x), 6)
    tail = exp_at_most_zero(-(size * size)) * polynomial((size - 3) / (size + 3), _ERF_TAIL)
    near_zero = x * polynomial(size * size, _ERF_NEAR_ZERO)
    return select(size < 1, near_zero, apply("copysign", 1 - tail, x))


def _saturating_ratio(
    x: Scalar, above: Sequence[float], below: Sequence[float], limit: float
) -> Scalar:
    """Past the limit the ratio is constant, so x carries it to exactly -1 or 1 at the clamp."""
    square = apply("min", x * x, limit**2)
    return clamp(x * polynomial(square, above) / polynomial(square, below), -1, 1)
