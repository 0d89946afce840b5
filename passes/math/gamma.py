"""lgamma and its first two derivatives.

Up to 6, the zeros are factors of a polynomial, so the results near them keep their relative
accuracy. Beyond is Stirling's series, and a negative argument is reflected.
"""

import math

from npucc.dialects.scalar import Scalar, apply, select
from npucc.passes.math.floats import DOUBLE, SINGLE, format_of, fused_polynomial

# fmt: off
# lgamma(x) (x + 2) / (x - 1) / (x - 2) in (x - 2) / (x + 2), for 1/2 <= x <= 6
_LGAMMA = {
    SINGLE: (
        1.6911374, 0.08606045, 0.5907334, 0.03484302, 0.36705458, 0.017667579, 0.25934312,
        0.014205338, 0.2726815, -0.008969738, -0.06424806, 0.033482578, 0.54433525,
    ),
    DOUBLE: (
        1.6911373403938685, 0.08606051360420529, 0.5907437265686313, 0.03483377778400027,
        0.366586018368436, 0.01796045628469263, 0.2672533573078495, 0.01082432329049235,
        0.21055775528444698, 0.007222407091451116, 0.173788981139333, 0.0051656681203392,
        0.14789229615526248, 0.0037914437086357276, 0.12998247743410293, 0.004175368535263701,
        0.10359615258419513, -0.009199030527485014, 0.17171180116755796, 0.08406598803194368,
        -0.22707461462748904, -0.40569679875489145, 1.0965002260512613, 1.3873839215646215,
        -1.9976963319073802, -3.0757870903431064, 2.5358612610308664, 4.0132736063863055,
        -1.1573305176918014, -2.3283748502570734,
    ),
}

# digamma(x) x / (x - root) in the same
_DIGAMMA = {
    SINGLE: (
        1.570615, 1.0553184, 0.37149495, 0.32114533, 0.22408688, 0.18908326, 0.15836166, 0.1423854,
        0.11131814, 0.07036022, 0.11013045, 0.18868676, 0.11379274,
    ),
    DOUBLE: (
        1.5706150772082106, 1.055318516952411, 0.37149258658847134, 0.32112913188999787,
        0.22418623989269637, 0.18955715652193514, 0.15691675766513047, 0.13637612694987078,
        0.11970047029241318, 0.10697585435216436, 0.096591645765749, 0.08808140304139901,
        0.08094852940139503, 0.07492941840113652, 0.06962274540676001, 0.06461497512141828,
        0.06121590599396091, 0.06105593521458813, 0.055455211218914544, 0.03574208238452699,
        0.038486555778593244, 0.09442318779319575, 0.09407774319062624, -0.039138924265306324,
        -0.08175918645042228, 0.09142520984482795, 0.18476320683989106, 0.07831784728167225,
    ),
}

# x (lgamma(x) - (x - 1/2) log(x) + x - log(2 pi) / 2) in 1 / x^2, for x >= 6
_LGAMMA_FAR = {
    SINGLE: (0.08333326, -0.0027561476),
    DOUBLE: (
        0.0833333333333333, -0.002777777777683062, 0.0007936507382930834, -0.0005952258876607536,
        0.0008404548588188535, -0.0018453205186173961, 0.00430223336396954,
    ),
}

# x^2 (log(x) - 1 / 2 x - digamma(x)) in the same
_DIGAMMA_FAR = {
    SINGLE: (0.08333333, -0.0083316555, 0.0038041086),
    DOUBLE: (
        0.08333333333333295, -0.008333333332002684, 0.0039682531891446085, -0.004166494412589614,
        0.007557397649475876, -0.020062823692529395, 0.05284348011653837,
    ),
}

# x^3 (trigamma(x) - 1 / x - 1 / 2 x^2) in the same
_TRIGAMMA_FAR = {
    SINGLE: (0.16666664, -0.033320148, 0.022513913),
    DOUBLE: (
        0.16666666666666644, -0.03333333333224522, 0.023809522971734498, -0.033333085990315106,
        0.07572133127891444, -0.25017393583650643, 1.0293736206569533, -3.419955994934241,
    ),
}

# sin(pi r) / pi r in r^2, for |r| <= 1/2
_SINC = {
    SINGLE: (1.0, -1.6449332, 0.8117149, -0.19044203, 0.024719201),
    DOUBLE: (
        1.0, -1.6449340668482264, 0.8117424252833394, -0.19075182412149658, 0.026147847805557536,
        -0.0023460808955200734, 0.0001484278416841416, -6.972100313670779e-06,
        2.4503008901533465e-07,
    ),
}

# Where digamma is zero: the nearest float, and the rest
_ROOT = {
    SINGLE: (1.4616321325302124, 1.2438149938918909e-08),
    DOUBLE: (1.4616321449683622, 9.549995429965697e-17),
}
# fmt: on

_FAR = 6


def lgamma(x: Scalar) -> Scalar:
    form, size = format_of(x), abs(x)
    log, inverse, is_small = apply("log", size), 1 / size, size < 0.5
    zeros = select(is_small, x * (x - 1), (size - 1) * (size - 2))
    moved = select(is_small, x + 1, size)
    near = zeros / (moved + 2) * fused_polynomial(_warped(moved), _LGAMMA[form])
    series = inverse * fused_polynomial(inverse * inverse, _LGAMMA_FAR[form])
    far = apply("fma", size - 0.5, log - 1, series + (math.log(math.tau) - 1) / 2)
    direct = select(size < _FAR, near, far)
    reflected = -apply("log", abs(size * _sine(_fraction(x)))) - direct
    result = select(is_small, near - log, select(x < 0, reflected, direct))
    is_pole = (x < 0) & _fraction(x).eq(0)
    return select(size.eq(math.inf) | is_pole, math.inf, result)


def digamma(x: Scalar) -> Scalar:
    form, size, fraction = format_of(x), abs(x), _fraction(x)
    inverse, is_small, (root, rest) = 1 / size, size < 0.5, _ROOT[form]
    moved = select(is_small, x + 1, size)
    near = (moved - root - rest) / moved * fused_polynomial(_warped(moved), _DIGAMMA[form])
    series = inverse * (0.5 + inverse * fused_polynomial(inverse * inverse, _DIGAMMA_FAR[form]))
    direct = select(size < _FAR, near, apply("log", size) - series)
    cotangent = math.pi * _sine(0.5 - abs(fraction)) / _sine(fraction)
    reflected = select(fraction.eq(0), math.nan, direct + inverse - cotangent)
    return select(is_small, near - apply("copysign", inverse, x), select(x < 0, reflected, direct))


def trigamma(x: Scalar) -> Scalar:
    moved = select(x < 0, 1 - x, x)
    inverse = 1 / (moved + _FAR)
    series = fused_polynomial(inverse * inverse, _TRIGAMMA_FAR[format_of(x)])
    total = inverse + inverse * inverse * (0.5 + inverse * series)
    for step in reversed(range(_FAR)):
        total += 1 / ((moved + step) * (moved + step))
    sine = _sine(_fraction(x))
    return select(x < 0, 1 / (sine * sine) - total, total)


def _warped(x: Scalar) -> Scalar:
    """This sends the pole at zero as far from the interval as infinity."""
    return (x - 2) / (x + 2)


def _fraction(x: Scalar) -> Scalar:
    return x - apply("round", x)


def _sine(r: Scalar) -> Scalar:
    """sin(pi r) / pi, for |r| <= 1/2"""
    return r * fused_polynomial(r * r, _SINC[format_of(r)])
