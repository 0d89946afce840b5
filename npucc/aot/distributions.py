"""Each of torch's random ops as arithmetic on random bits, for tracing to put in its place."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from npucc.capture import noise
from npucc.capture.keyed_ops import BITS, NORMAL
from npucc.runtime.errors import UnsupportedError
from npucc.torch_internals.decomposition_tables import Decompositions
from npucc.torch_internals.dispatcher import as_at_top_level
from npucc.torch_internals.operators import OpOverload, overloads, writes_an_operand
from npucc.torch_internals.schemas import named_arguments
from npucc.torch_internals.symbols import statically_known_true

aten = torch.ops.aten

_RANDOM_FROM = getattr(aten.random_, "from")
_WORD = 0xFFFFFFFF
_OPTIONS = ("dtype", "layout", "device", "memory_format")
_WHOLE_WEIGHT = 2.0**38  # 2^24 of these, the most that eager takes, still add up in an int64


# Numbers in the shape of `like`, and in the type that its dtype computes in


def _digits(dtype: torch.dtype) -> int:
    return 1 - round(math.log2(torch.finfo(dtype).eps))


def _whole(like: Tensor, digits: int) -> Tensor:
    return BITS(like.shape, torch.int32 if digits < 32 else torch.int64) & (2**digits - 1)


def _computed(like: Tensor) -> torch.dtype:
    return torch.promote_types(like.dtype, torch.float32)


def _unit(like: Tensor) -> Tensor:
    """In [0, 1), with only as many bits as the dtype holds, so that it never rounds to 1."""
    digits = _digits(like.dtype)
    return _whole(like, digits).to(_computed(like)) * 2.0**-digits


def _waiting_time(like: Tensor) -> Tensor:
    """Exponential and never zero. It is finest near zero, where a race is decided."""
    dtype = _computed(like)
    digits = torch.finfo(dtype).bits - 1
    below_zero = (_whole(like, digits).to(dtype) + 0.5) * -(2.0**-digits)
    return -below_zero.clamp_min(2.0 ** -_digits(dtype) - 1).log1p()


def _gaussian(like: Tensor) -> Tensor:
    if like.dtype != torch.float64:
        return NORMAL(like.shape)
    # Taylor's series suffices over half a turn, and float64's `sin` is a call for each element.
    sine = angle = math.pi * (_unit(like) - 0.5)
    for n in range(22, 0, -2):
        sine = angle - sine * (angle * angle * (1 / (n * (n + 1))))
    return (2 * _waiting_time(like)).sqrt() * sine


def _below(like: Tensor, count: Any) -> Tensor:
    """In [0, count): the high half of the 128-bit product of `count` and 64 random bits."""

    def halves(x: Any) -> tuple[Any, Any]:
        return (x >> 32) & _WORD if isinstance(x, Tensor) else x >> 32, x & _WORD

    (a, b), (c, d) = halves(BITS(like.shape, torch.int64)), halves(count)
    carry, middle = halves(a * d + halves(b * d)[0])
    return a * c + carry + halves(b * c + middle)[0]


# The in-place ops, which return what they would write


def _uniform(like: Tensor, low: float = 0.0, high: float = 1.0) -> Tensor:
    if (low, high) == (0, 1):
        return _unit(like)
    value = (_unit(like) * (high - low) + low).to(like.dtype)
    return value.where(value < high, low)  # it may have rounded up


def _normal(like: Tensor, mean: float = 0.0, std: float = 1.0) -> Tensor:
    return _gaussian(like) if (mean, std) == (0, 1) else _gaussian(like) * std + mean


def _exponential(like: Tensor, rate: float = 1.0) -> Tensor:
    value, limits = _waiting_time(like) * (1 / rate), torch.finfo(like.dtype)
    # float16 would round some to zero, whose logarithm a Gumbel draw takes.
    return value.clamp_min(limits.tiny * limits.eps) if like.dtype == torch.float16 else value


def _cauchy(like: Tensor, median: float = 0.0, sigma: float = 1.0) -> Tensor:
    wide = torch.empty_like(like, dtype=_computed(like))
    centred = _unit(wide) - 0.5 + torch.finfo(wide.dtype).eps / 4
    return (math.pi * centred).tan() * sigma + median


def _integers(like: Tensor, low: Any = 0, high: Any = None) -> Tensor:
    if like.is_floating_point():
        digits = _digits(like.dtype)
        high = 2**digits + 1 if high is None else high
        if isinstance(low, int) and isinstance(high, int):  # so that none rounds out of range
            low, high = -_rounded_down(-low, digits), _rounded_down(high - 1, digits) + 1
    elif high is None:
        high = 2 if like.dtype == torch.bool else torch.iinfo(like.dtype).max + 1
    if isinstance(count := high - low, int):
        return _below(like, count) + low
    if not isinstance(count, Tensor):
        count = torch.scalar_tensor(count, dtype=torch.int64)
    problem = "randint's upper bound must be above its lower bound"
    return noise.requiring(count > 0, problem, _below(like, count.long()) + low)


def _rounded_down(number: int, digits: int) -> int:
    spare = max(number.bit_length() - digits, 0)
    return number >> spare << spare


_FILLS: dict[OpOverload, Callable[..., Tensor]] = {
    aten.bernoulli_.float: lambda like, p=0.5: _whole(like, 31) <= round(p * 2**31) - 1,
    aten.cauchy_.default: _cauchy,
    aten.exponential_.default: _exponential,
    aten.geometric_.default: lambda like, p: (_waiting_time(like) / -math.log1p(-p)).ceil(),
    aten.log_normal_.default: lambda like, mean=1.0, std=2.0: _normal(like, mean, std).exp(),
    aten.normal_.default: _normal,
    aten.random_.default: _integers,
    aten.random_.to: lambda like, high: _integers(like, 0, high),
    _RANDOM_FROM: _integers,
    aten.uniform_.default: _uniform,
}


def _fill(op: OpOverload, like: Tensor, *parameters: Any) -> Tensor:
    if like.is_complex():
        raise UnsupportedError(f"{op}: a program cannot draw complex numbers")
    if all(isinstance(each, int | float | None) for each in parameters):
        try:  # only eager's kernel knows which dtypes and parameters it takes
            with as_at_top_level():
                op(torch.empty(1, dtype=like.dtype), *parameters, generator=torch.Generator())
        except RuntimeError as error:
            raise UnsupportedError(f"{op}: {error}") from None
    return aten.copy(like, _FILLS[op](like, *parameters))


# The other ops


def _factory(op: OpOverload, /, *args: Any, **kwargs: Any) -> Tensor:
    """`rand`, `randn`, `randint`, their `_like` forms, and `normal` of two numbers."""
    given = named_arguments(op, args, kwargs)
    options = {
        name: given[name] for name in _OPTIONS if name in kwargs and kwargs[name] is not None
    }
    if op.overloadpacket is aten.randint:
        options.setdefault("dtype", torch.int64)
    if "size" in given:
        like = torch.empty(given["size"], **options)
    else:
        like = torch.empty_like(given["self"], **options)
    if "high" in given:
        return _fill(_RANDOM_FROM, like, given.get("low", 0), given["high"])
    if op.overloadpacket in (aten.rand, aten.rand_like):
        return _fill(aten.uniform_.default, like)
    return _fill(aten.normal_.default, like, given.get("mean", 0.0), given.get("std", 1.0))


def _bernoulli(x: Tensor, p: float) -> Tensor:
    return _fill(aten.bernoulli_.float, x.new_empty(x.shape), p)


def _randperm(count: Any, dtype: torch.dtype | None = None, **_: Any) -> Tensor:
    """The order of 64-bit keys, among which a tie is too rare to matter."""
    return BITS([count], torch.int64).sort(stable=True)[1].to(dtype or torch.int64)


def _multinomial(weights: Tensor, count: Any, replacement: bool = False) -> Tensor:
    if not weights.is_floating_point() or weights.dim() not in (1, 2):
        raise UnsupportedError("multinomial takes a vector or a matrix of floats")
    is_too_many = not replacement and statically_known_true(count > weights.shape[-1])
    if is_too_many or statically_known_true(count < 1):
        raise UnsupportedError(f"multinomial cannot take {count} samples of {weights.shape[-1]}")
    weights = weights.to(_computed(weights))
    shares = weights / weights.amax(-1, keepdim=True)
    is_single = statically_known_true(count == 1)
    if replacement and not is_single:
        # Sums of integers are exact in any order, so a weight of zero has no place on the line.
        ends = (shares * _WHOLE_WEIGHT).long().cumsum(-1)
        places = _below(ends.new_empty(*ends.shape[:-1], count), ends[..., -1:])
        return noise.if_probabilities(weights, torch.searchsorted(ends, places, right=True))
    # A race of exponential clocks, which a weight of zero does not enter.
    speeds = (shares / _waiting_time(weights)).where(weights > 0, -1)
    if is_single:
        return noise.if_probabilities(weights, speeds.argmax(-1, keepdim=True))
    fastest, winners = speeds.topk(count)
    problem = "multinomial without replacement has fewer probabilities above zero than samples"
    is_enough = (fastest >= 0) | (weights.amax(-1, keepdim=True) == 0) | fastest.isnan()
    return noise.if_probabilities(weights, noise.requiring(is_enough, problem, winners))


def _rrelu(
    x: Tensor, slopes: Tensor, lower: float = 1 / 8, upper: float = 1 / 3, training: bool = False
) -> tuple[Tensor, Tensor]:
    if not training:
        return aten.leaky_relu(x, (lower + upper) / 2), slopes.clone()
    slopes = _fill(aten.uniform_.default, torch.empty_like(x), lower, upper).where(x <= 0, 1)
    return x * slopes, slopes


def _on_a_blank(op: OpOverload, x: Tensor, *parameters: Any) -> Tensor:
    return _fill(op, torch.empty_like(x), *parameters)


def _with_no_generator(formula: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if any(isinstance(each, torch.Generator) for each in (*args, kwargs.pop("generator", None))):
        raise UnsupportedError(
            "a program draws from a generator of its own, which `program.seed` sets: "
            "remove the `generator` argument of the random op"
        )
    return formula(*args, **kwargs)


def _table() -> Decompositions:
    packets = aten.rand, aten.randn, aten.randint, aten.rand_like, aten.randn_like
    factories = [op for each in (*packets, aten.randint_like) for op in overloads(each)]
    made = [op for op in (*factories, aten.normal.float_float) if not writes_an_operand(op)]
    table: Decompositions = {
        **{op: functools.partial(_factory, op) for op in made},
        **{op: functools.partial(_on_a_blank, fill) for op, fill in noise.FILLS.items()},
        **{op: functools.partial(formula, _fill) for op, formula in noise.FORMULAS.items()},
        aten.bernoulli.p: _bernoulli,
        aten.multinomial.default: _multinomial,
        aten.randperm.default: _randperm,
        aten.randperm.generator: _randperm,
        aten.rrelu_with_noise_functional.default: _rrelu,
    }
    return {op: functools.partial(_with_no_generator, each) for op, each in table.items()}


DISTRIBUTIONS = _table()
