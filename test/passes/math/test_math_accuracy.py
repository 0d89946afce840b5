"""The error of compiled float functions in units in the last place, against a wider type."""

import math

import mpmath
import numpy as np
import pytest
import torch

import npucc

SPECIALS = [0, 0.5, 1, 2, 3, 1e-45, 1e-39, 88.72, 88.73, 103.9, 709.78, 745.1, 3e38, math.inf]
SPECIALS += [-value for value in map(float, SPECIALS)] + [math.nan, 7.729178919452372e28]


def power(exponent):
    return lambda x: x**exponent, lambda x: np.power(x, np.full_like(x, np.float32(exponent)))


# The function in torch and in NumPy, then the bound in f32 and in f64.
UNARY = {
    "exp": (torch.exp, np.exp, 3, 2),
    "exp_at_most_zero": (lambda x: torch.exp(-x.abs()), lambda x: np.exp(-abs(x)), 3, 2),
    "one_plus_exp": (lambda x: 1 + torch.exp(x), lambda x: 1 + np.exp(x), 3, 2),
    "exp2": (torch.exp2, np.exp2, 2, 2),
    "expm1": (torch.expm1, np.expm1, 2, 3),
    "log": (torch.log, np.log, 2, 2),
    "log1p": (torch.log1p, np.log1p, 2, 2),
    "tanh": (torch.tanh, np.tanh, 7, 3),
    "erf": (torch.erf, np.vectorize(math.erf), 8, 3),
    "sin": (torch.sin, np.sin, 4, 1),
    "cos": (torch.cos, np.cos, 4, 1),
    "atan": (torch.atan, np.arctan, 3, 1),
    "pow_of_roots": (*power(-0.75), 4, 4),
    "pow_of_squares": (*power(5), 4, 4),
    "pow_of_a_constant": (*power(-2.375), 3, 1),
}

# The simulator stands in for the chip's exp and log with NumPy's, which are within 4 ulp.
ON_THE_CHIPS_OWN = {"exp", "exp_at_most_zero", "one_plus_exp", "log", "log1p"}

CASES = [("cpu", np.float32), ("cpu", np.float64), ("ascend910b", np.float32)]


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def compiled(function, inputs, target):
    tensors = tuple(map(torch.from_numpy, inputs))
    return npucc.compile(Function(function), tensors, target=target)(*tensors)


def points(dtype, count=20_000):
    """Special values, every exponent, and the ranges where these functions do something."""
    random = np.random.default_rng(0)
    any_bits = np.frombuffer(random.bytes(count * dtype().nbytes), dtype)
    ranges = [random.uniform(-limit, limit, count) for limit in (1, 5, 110, 750, 2e5)]
    return np.concatenate([SPECIALS, any_bits, *ranges]).astype(dtype)


def assert_within(actual, exact, bound, name):
    actual = actual.numpy()
    rounded = exact.astype(actual.dtype)
    finite, zero = np.isfinite(rounded), rounded == 0
    np.testing.assert_array_equal(actual[~finite], rounded[~finite], name)
    np.testing.assert_array_equal(np.signbit(actual[zero]), np.signbit(rounded[zero]), name)
    ulp = np.spacing(np.nextafter(abs(rounded), 0))
    assert (abs(actual - exact) / ulp)[finite].max() <= bound, name


@pytest.fixture(autouse=True)
def quiet_numpy():
    with np.errstate(all="ignore"):
        yield


@pytest.mark.parametrize(("target", "dtype"), CASES)
def test_unary_functions(target, dtype):
    x = points(dtype)
    copies = [x.copy() for _ in UNARY]  # so that no function borrows another's expansion
    results = compiled(lambda *xs: [f(x) for (f, *_), x in zip(UNARY.values(), xs)], copies, target)
    for (name, (_, reference, single, double)), result in zip(UNARY.items(), results):
        bound = single if dtype is np.float32 else double
        if target != "cpu" and name in ON_THE_CHIPS_OWN:
            bound += 4
        assert_within(result, reference(x.astype(np.longdouble)), bound, name)


# The function in torch and in mpmath, where it is measured, and the bound.
SPECIAL = {
    "erfc": (torch.erfc, mpmath.erfc, (-6, 27), 6),
    "erfcx": (torch.special.erfcx, lambda x: mpmath.erfc(x) * mpmath.exp(x * x), (-9, 90), 6),
    "erfinv": (torch.erfinv, mpmath.erfinv, (-1, 1), 4),
    "log_ndtr": (torch.special.log_ndtr, lambda x: mpmath.log(mpmath.ncdf(x)), (-40, 8), 8),
    "lgamma": (torch.lgamma, mpmath.loggamma, (0, 12), 6),
    "digamma": (torch.digamma, mpmath.digamma, (0, 12), 6),
    "trigamma": (lambda x: x.polygamma(1), lambda x: mpmath.psi(1, x), (0, 12), 4),
}


@pytest.mark.parametrize(("target", "dtype"), CASES)
def test_special_functions(target, dtype, count=60):
    random = np.random.default_rng(2)
    inputs = [random.uniform(*span, count).astype(dtype) for *_, span, _ in SPECIAL.values()]
    functions = [function for function, *_ in SPECIAL.values()]
    results = compiled(lambda *xs: [f(x) for f, x in zip(functions, xs)], inputs, target)
    with mpmath.workdps(40):
        for (name, (_, reference, _, bound)), x, result in zip(SPECIAL.items(), inputs, results):
            exact = np.array([np.longdouble(str(reference(mpmath.mpf(float(y))))) for y in x])
            assert_within(result, exact, bound + 3 * (target != "cpu"), name)


@pytest.mark.parametrize(("target", "dtype"), CASES)
def test_special_functions_at_their_poles_and_ends(target, dtype):
    ends = [value for value in SPECIALS if not 0 < abs(value) < 1e-30]
    x = np.array([*ends, *np.linspace(-7.01, 0.99, 41), 1 - np.finfo(dtype).epsneg], dtype)
    functions = [function for function, *_ in SPECIAL.values()]
    results = compiled(lambda x: [function(x) for function in functions], [x], target)
    for name, function, result in zip(SPECIAL, functions, results):
        expected = function(torch.from_numpy(x).double()).to(result.dtype)
        if name == "trigamma":  # eager misses the poles, by the rounding of pi
            expected[(x <= 0) & (x == x.round()) & np.isfinite(x)] = math.inf
        bound = 3e-6 if dtype is np.float32 else 1e-8
        torch.testing.assert_close(result, expected, rtol=bound, atol=bound, equal_nan=True)


@pytest.mark.parametrize(("target", "dtype"), CASES)
def test_binary_functions(target, dtype):
    random, limits = np.random.default_rng(1), np.finfo(dtype)
    grid, anywhere = np.meshgrid(SPECIALS, SPECIALS), points(dtype)
    near_one = random.uniform(0.6, 1.5, 20_000)
    exponents = random.uniform(limits.minexp - limits.nmant - 1, limits.maxexp, near_one.size)
    full_range = exponents / np.log2(near_one)
    x = np.concatenate([grid[0].flat, anywhere, near_one]).astype(dtype)
    y = np.concatenate([grid[1].flat, random.permutation(anywhere), full_range]).astype(dtype)
    pairs = {
        torch.pow: (np.power, 6, 1),
        torch.atan2: (np.arctan2, 3, 1),
        torch.copysign: (np.copysign, 0, 0),
        torch.fmod: (np.fmod, 0, 0),
    }
    results = compiled(lambda x, y: [function(x, y) for function in pairs], [x, y], target)
    for (reference, single, double), result in zip(pairs.values(), results):
        exact = reference(x.astype(np.longdouble), y.astype(np.longdouble))
        assert_within(result, exact, single if dtype is np.float32 else double, reference.__name__)


def test_double_precision_sines_near_their_zeros():
    quarters = np.rint(np.geomspace(1, 1e15, 20_000)).astype(np.longdouble)
    x = (quarters * np.arccos(np.longdouble(0))).astype(np.float64)
    sine, cosine = compiled(lambda x: (x.sin(), x.cos()), [x], "cpu")
    assert_within(sine, np.sin(x.astype(np.longdouble)), 1, "sin")
    assert_within(cosine, np.cos(x.astype(np.longdouble)), 1, "cos")


@pytest.mark.parametrize(("target", "dtype"), CASES)
def test_whole_powers_of_two_are_exact(target, dtype):
    x = np.arange(-1100, 1100, dtype=dtype)
    np.testing.assert_array_equal(
        compiled(torch.exp2, [x], target), np.ldexp(dtype(1), x.astype(int))
    )


@pytest.mark.parametrize("target", ["cpu", "ascend910b"])
def test_tanh_and_erf_saturate_exactly(target):
    x = np.linspace(-12, 12, 100_001, dtype=np.float32)
    for result in compiled(lambda x: (x.tanh(), x.erf()), [x], target):
        assert result.abs().max() == 1
        assert torch.equal(result[abs(x) > 9.1], torch.from_numpy(np.sign(x[abs(x) > 9.1])))


@pytest.mark.parametrize(
    "shift",
    [
        lambda x, y: x.amax(1, True),
        lambda x, y: x.amax(0, True),
        lambda x, y: x.amax(1),
        lambda x, y: x.amin(1, True),
        lambda x, y: y.amax(1, True),
        lambda x, y: x[:, :8].amax(1, True),
        lambda x, y: x.tril().amax(1, True),
    ],
)
def test_only_a_values_own_maximum_bounds_it(shift):
    x, y = torch.randn(2, 24, 24, generator=torch.Generator().manual_seed(0)) * 60
    result = compiled(lambda x, y: (x - shift(x, y)).exp(), [x.numpy(), y.numpy()], "cpu")
    assert_within(result, np.exp((x - shift(x, y)).double().numpy()), 3, "exp")
