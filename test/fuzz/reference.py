"""What a case should give, and how far rounding may move that."""

import re
import warnings

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from fuzz.cases import DTYPES

_ROUNDINGS = 4  # how many units in the last place each op of the noisy run may be off
_SPREADS = 4
_SAMPLES = 24


def observe(function, arguments, gradients):
    """The results, then the arguments as the call left them, then their gradients."""
    leaves = [x.requires_grad_() for x in arguments if gradients and x.is_floating_point()]
    results = list(function(*arguments))
    seen = [x.detach() for x in (*results, *arguments)]
    if roots := [y for y in results if y.requires_grad]:
        seeds = [(torch.arange(y.numel()) % 7 - 3).view(y.shape).to(y.dtype) for y in roots]
        found = torch.autograd.grad(roots, leaves, seeds, allow_unused=True)
        seen += [torch.zeros_like(x) if grad is None else grad for x, grad in zip(leaves, found)]
    return seen


def eager(case, call):
    return observe(case.function(), case.arguments(call), case.gradients)


def first_results(case):
    """The first result of each call, or None if eager refuses the program."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return [eager(case, call)[0] for call in case.calls]
    except (RuntimeError, ValueError, IndexError, TypeError, AssertionError, ZeroDivisionError):
        return None


def difference(case, call, got):
    """How `got` differs from what the call should give; None if it is right.

    A float may be as far from the float64 result as rounding each op a little otherwise moves
    it. An integer may differ only where that changes it too, as at a near tie.
    """
    wanted = eager(case, call)
    forms = [[(x.shape, x.dtype) for x in each] for each in (got, wanted)]
    if forms[0] != forms[1]:
        return f"gave {forms[0]}, not {forms[1]}"
    unequal = [n for n, pair in enumerate(zip(got, wanted)) if not _is_close(*pair)]
    if not unequal:
        return None
    exact = _in_float64(case, call, noise=0)
    spreads = [(x.double() - y).abs() for x, y in zip(wanted, exact)]
    for _ in range(_SAMPLES):
        noisy = _in_float64(case, call, _ROUNDINGS * _epsilon(case))
        spreads = [torch.fmax(old, (x - y).abs()) for old, x, y in zip(spreads, noisy, exact)]
        unequal = [n for n in unequal if not _is_within(got[n], wanted[n], exact[n], spreads[n])]
        if not unequal:
            return None
    ours, theirs = got[unequal[0]].double(), wanted[unequal[0]].double()
    worst = (ours - theirs).abs().nan_to_num(torch.inf).argmax()
    ours, theirs = (x.flatten()[worst].item() for x in (ours, theirs))
    return f"gave {ours}, not {theirs}, at {worst} in value {unequal[0]} of call {call}"


def _is_close(ours, theirs):
    bound = 2 * torch.finfo(ours.dtype).eps if ours.is_floating_point() else 0
    return torch.allclose(ours.double(), theirs.double(), bound, 0, equal_nan=True)


def _is_within(ours, theirs, exact, spread):
    if not ours.is_floating_point():
        return bool(((ours == theirs) | (spread > 0)).all())
    finite = spread.nan_to_num(0, 0, 0).max()
    allowed = _SPREADS * finite + torch.finfo(ours.dtype).eps * (exact.abs() + 1e-3)
    overflows = ~theirs.isfinite() & (~ours.isfinite() | exact.isfinite())
    return bool((((ours.double() - exact).abs() <= allowed) | (ours == theirs) | overflows).all())


def _epsilon(case):
    """That of the least precise float in the program; integers become float32."""
    named = {each.dtype for each in case.inputs} | {n for n in DTYPES if f"({n})" in case.source}
    floats = [DTYPES[name] for name in named if DTYPES[name].is_floating_point]
    return max(torch.finfo(x).eps for x in floats + [torch.float32] * (named != {"f64"}))


def _in_float64(case, call, noise):
    wide = {name: torch.float64 if x.is_floating_point else x for name, x in DTYPES.items()}
    values = case.arguments(call)
    torch.set_default_dtype(torch.float64)
    try:
        with _Noisy(noise):
            values = [each.laid_out(x.to(wide[each.dtype])) for each, x in zip(case.inputs, values)]
            return [x.double() for x in observe(case.function(wide), values, case.gradients)]
    finally:
        torch.set_default_dtype(torch.float32)


class _Noisy(TorchDispatchMode):
    """Moves each float that an op computes by a small random share of itself."""

    def __init__(self, noise):
        super().__init__()
        self.noise = noise

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        # A norm rounds its mean before it subtracts it, which noise in its result cannot show.
        if self.noise and re.fullmatch(r"native_(group|layer|batch)_norm\.default", op.__name__):
            args = args[0] * (1 + self.noise * (2 * torch.rand(args[0].shape) - 1)), *args[1:]
        results = op(*args, **(kwargs or {}))
        # The gradient of an extreme looks for the elements that equal it.
        noise = 0 if re.search("max(?<!softmax)|min|vector_norm", op.__name__) else self.noise
        if noise and re.search("mm|conv|sum|attention", op.__name__):  # a long sum drifts further
            longest = max(max(x.shape, default=1) for x in args if isinstance(x, torch.Tensor))
            noise += torch.finfo(torch.float32).eps * longest**0.5
        for x in results if isinstance(results, tuple) else [results]:
            fresh = isinstance(x, torch.Tensor) and not op.is_view and 0 not in x.stride()
            if fresh and x.is_floating_point() and noise:
                x.data.mul_(1 + noise * (2 * torch.rand(x.shape) - 1))
        return results
