"""erfc and erfinv, and the functions that keep their tails accurate."""

import math

from npucc.dialects.scalar import Scalar, apply, select
from npucc.passes.math.floats import DOUBLE, SINGLE, format_of, fused_polynomial

# fmt: off
# (1 + 2 x) exp(x^2) erfc(x) in (x - 3) / (x + 3), for x >= 0
_ERFCX = {
    SINGLE: (
        1.253008, -0.13562107, -0.047562156, 0.12964411, -0.11927527, 0.06831657, -0.023763577,
        0.0024991168, 0.0018750791, -0.00072645367, -9.254517e-05, 7.7310244e-05,
    ),
    DOUBLE: (
        1.2530080582697296, -0.13562110612458117, -0.0475622943534492, 0.1296451587027594,
        -0.11927366341538638, 0.0683080273440099, -0.02377051491717134, 0.0025293918156939696,
        0.0018886903449991718, -0.0007798322696543306, -0.00010515971958448065,
        0.0001250993424583729, 4.949196649968345e-06, -2.0100542268525612e-05,
        -7.308281468783614e-07, 3.472370944977168e-06, 3.5576086684080595e-07,
        -6.166011460398726e-07, -1.4047654315428462e-07, 1.0183620603842736e-07,
        4.1064013667940355e-08, -1.3312919661038687e-08, -8.217595058711455e-09,
        9.862533510345587e-10, 8.393734858690877e-10,
    ),
}

# erfinv(x) / x for w = -log(1 - x^2): in w - 3 up to 6.25, in sqrt(w) - 3.25 up to 16.5, and then
# in sqrt(w) - 5, which only f64 reaches
_ERFINV_MIDDLE = {
    SINGLE: (
        1.6235421, 0.24163042, -0.0057381704, -0.00083620474, 0.00019510572, -1.2703845e-05,
        -1.7687204e-06, 4.4766264e-07, -1.9268873e-08, -5.4351417e-09, 6.68134e-10,
    ),
    DOUBLE: (
        1.6235420064648298, 0.2416304041661585, -0.005738135221006096, -0.0008361817769114213,
        0.00019506132441424604, -1.2716422632653502e-05, -1.7480020975038397e-06,
        4.4998541740641495e-07, -2.368872564029038e-08, -5.467173061258698e-09,
        1.110797144221318e-09, -3.1428209205354297e-11, -1.732846278976017e-11,
        2.6997302850514222e-12, 6.177887175681615e-15, -5.307393924989654e-14,
        6.340353129981971e-15, 2.917734208710376e-16, -1.626299564560578e-16, 1.150878418157554e-17,
        2.0436944418437456e-18, -3.316180818496599e-19, -1.0235517070817915e-20,
        3.1905586173417536e-21,
    ),
}
_ERFINV_TAIL = {
    SINGLE: (
        3.0838857, 1.0052587, 0.005369626, -0.0037446711, 0.0025006044, -0.0017298354, 0.0009402975,
        -0.00025883052,
    ),
    DOUBLE: (
        3.0838856104922208, 1.005258967694164, 0.005370914553578068, -0.003751208508051987,
        0.0024914420966853134, -0.0016882755409245785, 0.0009532893690004029,
        -0.00035503773526760456, 2.4031210604138232e-05, 6.828650984371921e-05,
        -4.731875511617075e-05, 1.2467781427578e-05, 2.9250682370221605e-06,
        -3.9932289204951975e-06, 1.4998209225778231e-06, -1.5423674095234318e-08,
        -2.7234344274970035e-07, 1.2079411464200974e-07, 1.070816906088508e-09,
        -1.1287798936315686e-08,
    ),
}
_ERFINV_END = {
    DOUBLE: (
        4.849906401408584, 1.010300464864544, -0.00013871931836786377, -0.00021503011975326826,
        7.599527774585437e-05, -1.968177190575583e-05, 4.526056412548825e-06, -9.93020699693248e-07,
        2.2903111800802006e-07, -6.758920104946164e-08, 2.908711651615948e-08,
        -1.5184181559063977e-08, 7.693828136191239e-09, -3.5578200318689657e-09,
        1.455314126079688e-09, -3.8166364004716753e-10, -1.2837000625775793e-11,
        2.80114496052226e-11,
    ),
}
# fmt: on

_UNDERFLOW = 28  # erfc is zero from here on, in either type


def erfc(x: Scalar) -> Scalar:
    size = apply("min", abs(x), _UNDERFLOW)
    tail = _exp_of_square(size, sign=-1) * _scaled_tail(size)
    return select(x < 0, 2 - tail, tail)


def erfcx(x: Scalar) -> Scalar:
    """exp(x^2) erfc(x)"""
    tail = _scaled_tail(abs(x))
    return select(x < 0, 2 * _exp_of_square(apply("max", x, -_UNDERFLOW), sign=1) - tail, tail)


def log_ndtr(x: Scalar) -> Scalar:
    """The logarithm of the normal distribution function."""
    half_tail = _scaled_tail(abs(x) * math.sqrt(0.5)) * 0.5
    density = _exp_of_square(apply("min", abs(x), 2 * _UNDERFLOW), sign=-0.5)
    below, above = apply("log", half_tail) - x * 0.5 * x, apply("log1p", -(density * half_tail))
    return select(x < 0, below, above)


def erfinv(x: Scalar) -> Scalar:
    form, w = format_of(x), -apply("log", (1 - x) * (1 + x))
    root = apply("sqrt", apply("max", w, 1))
    ratio = fused_polynomial(root - 3.25, _ERFINV_TAIL[form])
    if form in _ERFINV_END:
        ratio = select(w < 16.5, ratio, fused_polynomial(root - 5, _ERFINV_END[form]))
    ratio = select(w < 6.25, fused_polynomial(w - 3, _ERFINV_MIDDLE[form]), ratio)
    return x * select(w.eq(math.inf), math.inf, ratio)


def _scaled_tail(size: Scalar) -> Scalar:
    bounded = apply("min", size, 2.0**60)
    ratio = fused_polynomial((bounded - 3) / (bounded + 3), _ERFCX[format_of(size)])
    return ratio * 0.5 / (size + 0.5)


def _exp_of_square(x: Scalar, sign: float) -> Scalar:
    """exp(sign x^2), for a power of two. The square's rounding would cost x^2 ulp."""
    form, square = format_of(x), x * x
    head = (form.bits(x) & -(1 << (form.fraction_bits + 2) // 2)).bitcast(x.dtype)
    lost = (head * head - square) + (x - head) * (x + head)
    return apply("exp", square * sign) * (1 + lost * sign)
