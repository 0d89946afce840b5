"""Index arithmetic: polynomials over loop axes, dynamic sizes and floor divisions.

Every view, window and tile is an `Index`, so all view logic is the simplification done here.
An axis knows its extent, which is how `(4 * i + j) // 4` becomes `i` when `j < 4`. A remainder
is kept as `a - b * (a // b)`, so flattening a reshaped index cancels by itself.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from npucc.dialects.caches import cached_for_a_compile
from npucc.dialects.index_walk import IndexText, IndexValue, IndexWalk, T


@dataclass(frozen=True)
class Size:
    """A dynamic size, never negative. Schedules are tuned for `hint` and right for any value."""

    number: int
    hint: int
    limit: int | None = None
    least: int = 0

    def visit(self, walk: IndexWalk[T]) -> T:
        return walk.size(self)


@dataclass(frozen=True)
class Axis:
    """The loop variable at `position`, counting from zero up to `extent`."""

    position: int
    extent: Index

    def visit(self, walk: IndexWalk[T]) -> T:
        return walk.axis(self)


@dataclass(frozen=True)
class Quotient:
    """Floor division by a positive divisor that holds no axis."""

    dividend: Index
    divisor: Index

    def visit(self, walk: IndexWalk[T]) -> T:
        return walk.quotient(self)


Atom = Size | Axis | Quotient
Monomial = tuple[Atom, ...]


def _order(atom: Atom) -> tuple[Any, ...]:
    if isinstance(atom, Quotient):
        return 1, str(atom.dividend), str(atom.divisor)
    return (0, atom.position) if isinstance(atom, Axis) else (2, atom.number)


def _varies(atom: Atom) -> bool:
    return isinstance(atom, Axis) or (isinstance(atom, Quotient) and bool(atom.dividend.axes))


class Index:
    """An immutable integer expression in a canonical form; it equals an int when it is one."""

    terms: tuple[tuple[Monomial, int], ...]
    offset: int
    constant: int | None
    _hash: int

    def __new__(cls, terms: Mapping[Monomial, int]) -> Index:
        """Equal indices are mostly one object, so what is found out about it is found once."""
        return _sorted(tuple(terms.items()))

    def __reduce__(self) -> tuple[Any, ...]:
        return Index, (dict(self.terms),)  # a hash holds only in the process that made it

    @staticmethod
    def of(value: Index | Atom | int) -> Index:
        if isinstance(value, Index):
            return value
        return _constant(value) if isinstance(value, int) else _atom(value)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Index):
            return self is other or (self._hash == other._hash and self.terms == other.terms)
        return self.constant is not None and self.constant == other

    def __add__(self, other: Index | int) -> Index:
        return _total((self, other))

    __radd__ = __add__

    def __neg__(self) -> Index:
        return self * -1

    def __sub__(self, other: Index | int) -> Index:
        return _subtract(self, other)

    def __rsub__(self, other: int) -> Index:
        return -self + other

    def __mul__(self, other: Index | int) -> Index:
        return _multiply(self, other)

    __rmul__ = __mul__

    def __floordiv__(self, divisor: Index | int) -> Index:
        return _floor_divide(self, divisor)

    def __rfloordiv__(self, dividend: int) -> Index:
        return Index.of(dividend) // self

    def __mod__(self, divisor: Index | int) -> Index:
        return _remainder(self, divisor)

    def ceil_div(self, divisor: Index | int) -> Index:
        return (self + divisor - 1) // divisor

    @cached_for_a_compile
    def exact_div(self, divisor: Index) -> Index | None:
        """The polynomial that gives `self` when multiplied by `divisor`, if there is one."""
        if divisor == 0:
            return None
        (lead, scale), rest, result = divisor.terms[0], self, ZERO
        while rest != 0:
            atoms, coefficient = list(rest.terms[0][0]), rest.terms[0][1]
            if coefficient % scale or any(atoms.count(a) < lead.count(a) for a in lead):
                return None
            for atom in lead:
                atoms.remove(atom)
            step = Index({tuple(atoms): coefficient // scale})
            rest, result = rest - step * divisor, result + step
        return result

    @cached_property
    def parts(self) -> dict[Axis | Quotient | None, Index]:
        """Each varying atom's coefficient, and under None what does not vary."""
        groups: dict[Any, dict[Monomial, int]] = defaultdict(dict)
        for atoms, coefficient in self.terms:
            varying = next(filter(_varies, atoms), None)
            groups[varying][tuple(a for a in atoms if a is not varying)] = coefficient
        return {atom: Index(terms) for atom, terms in groups.items()}

    @cached_property
    def quotients(self) -> tuple[Quotient, ...]:
        """The divisions that depend on an axis, outermost only."""
        return tuple(atom for atom in self.parts if isinstance(atom, Quotient))

    @cached_property
    def axes(self) -> frozenset[int]:
        """The positions of the axes that this depends on."""
        direct = frozenset(atom.position for atom in self.parts if isinstance(atom, Axis))
        return direct.union(*(quotient.dividend.axes for quotient in self.quotients))

    @cached_property
    def divisions(self) -> int:
        """How many divisions of axes this holds, nested ones included."""
        return sum(1 + quotient.dividend.divisions for quotient in self.quotients)

    @cached_property
    def as_axis(self) -> int | None:
        """The position of the axis that this is, if it is nothing more."""
        match self.terms:
            case [[[Axis(position)], 1]]:
                return position
        return None

    @cached_for_a_compile
    def stride(self, position: int) -> Index | None:
        """How much this grows with each step along an axis; None if the steps are uneven."""
        if position not in self.axes:
            return ZERO
        if any(position in quotient.dividend.axes for quotient in self.quotients):
            return None
        return next(
            coefficient
            for atom, coefficient in self.parts.items()
            if isinstance(atom, Axis) and atom.position == position
        )

    def split(self, positions: Collection[int]) -> tuple[Index, dict[Axis | Quotient, Index]]:
        """What is the same all along these axes, and the coefficient of each atom that is not."""
        varying = {
            atom: scale
            for atom, scale in self.parts.items()
            if atom is not None and not Index.of(atom).axes.isdisjoint(positions)
        }
        return self - dot(map(Index.of, varying), varying.values()), varying

    def substitute(self, axes: Mapping[int, Index]) -> Index:
        """Replace the axes at the given positions, all at once."""
        if self.as_axis is not None:
            return axes.get(self.as_axis, self)
        if not self.axes:
            return self
        used = tuple([(position, axes[position]) for position in self.axes if position in axes])
        return _substitute(self, used) if used else self

    def evaluate(self, sizes: Sequence[int] | None = None, axes: Sequence[Any] = ()) -> Any:
        """The value at the given sizes (the hints by default) and axes, which may be arrays."""
        return IndexValue(sizes, axes).index(self)

    @cached_property
    def hint(self) -> int:
        """The typical value of an index that holds no axis."""
        return int(self.evaluate())

    @cached_property
    def lower(self) -> Index | None:
        """A bound from below that holds no axis, if one can be found."""
        bound = []
        for atom, scale in self.parts.items():
            if atom is None:
                bound.append(scale)
                continue
            rising = scale.nonnegative
            if not rising and not (-scale).nonnegative:
                return None
            if isinstance(atom, Axis):
                bound.append(ZERO if rising else (atom.extent - 1) * scale)
            elif (end := atom.dividend.lower if rising else atom.dividend.upper) is not None:
                bound.append(end // atom.divisor * scale)
            else:
                return None
        return total(bound)

    @cached_property
    def upper(self) -> Index | None:
        """A bound from above that holds no axis, if one can be found."""
        return None if (bound := (-self).lower) is None else -bound

    @cached_property
    def limit(self) -> int | None:
        """A number that this never exceeds, whatever the dynamic sizes are."""
        if self.axes:
            return None if self.upper is None else self.upper.limit
        bound = self.offset
        for atoms, coefficient in self.terms:
            if not all(map(_is_nonnegative, atoms)):
                return None
            if atoms and coefficient > 0:
                limits = [limit for atom in atoms if (limit := _limit(atom)) is not None]
                if len(limits) < len(atoms):
                    return None
                bound += coefficient * math.prod(limits)
        return bound

    @cached_property
    def nonnegative(self) -> bool:
        """Whether this is provably at least zero."""
        if self.constant is not None:
            return self.constant >= 0
        if all(scale > 0 and all(map(_is_nonnegative, atoms)) for atoms, scale in self.terms):
            return True
        if self.axes and self.lower is not None and self.lower.nonnegative:
            return True
        return any(relaxed.nonnegative for relaxed in self._without_a_quotient())

    def _without_a_quotient(self) -> Iterable[Index]:
        """Bounds from below that use `a - b < b * (a // b) <= a`."""
        found = (a for atoms, _ in self.terms for a in atoms if isinstance(a, Quotient))
        for quotient in list(dict.fromkeys(found))[:2]:
            rest = Index({atoms: scale for atoms, scale in self.terms if quotient not in atoms})
            scale = (self - rest).exact_div(Index.of(quotient))
            if scale is not None and not scale.axes:
                dividend, divisor = quotient.dividend, quotient.divisor
                if (times := scale.exact_div(divisor)) is None and divisor.constant is not None:
                    rest, times = rest * divisor + divisor - 1, scale
                if times is not None and (-times).nonnegative:
                    yield rest + times * dividend
                elif times is not None and times.nonnegative:
                    yield rest + times * (dividend - divisor + 1)

    def below(self, end: Index | int) -> bool:
        """Whether this is provably in `range(end)`."""
        return self.nonnegative and (end - 1 - self).nonnegative

    @cached_property
    def _text(self) -> str:
        return IndexText().index(self)

    def __repr__(self) -> str:
        """A Python expression over the axes d0, d1... and the sizes s0, s1..."""
        return self._text


def axis(position: int, extent: Index | int) -> Index:
    return _axis(position, Index.of(extent))


def axes_of(extents: Iterable[Index | int], first: int = 0) -> tuple[Index, ...]:
    return _axes_of(tuple(extents), first)


@cached_for_a_compile
def _axes_of(extents: tuple[Index | int, ...], first: int) -> tuple[Index, ...]:
    return tuple(axis(position, extent) for position, extent in enumerate(extents, first))


def total(indices: Iterable[Index | int]) -> Index:
    return _total(tuple(indices))


@cached_for_a_compile
def _total(indices: tuple[Index | int, ...]) -> Index:
    terms: dict[Monomial, int] = defaultdict(int)
    for index in indices:
        for atoms, coefficient in Index.of(index).terms:
            terms[atoms] += coefficient
    return Index(terms)


def product(indices: Iterable[Index | int]) -> Index:
    return _product(tuple(indices))


@cached_for_a_compile
def _product(indices: tuple[Index | int, ...]) -> Index:
    return math.prod(map(Index.of, indices), start=ONE)


def dot(indices: Iterable[Index], strides: Iterable[Index]) -> Index:
    return _dot(tuple(indices), tuple(strides))


@cached_for_a_compile
def _dot(indices: tuple[Index, ...], strides: tuple[Index, ...]) -> Index:
    return total(index * stride for index, stride in zip(indices, strides, strict=True))


def unflatten(flat: Index, extents: Sequence[Index]) -> tuple[Index, ...]:
    """The row-major coordinates of `flat`. The first is not wrapped, so it may be out of range."""
    coordinates = []
    for extent in reversed(extents[1:]):
        coordinates.append(flat % extent)
        flat //= extent
    return (flat, *reversed(coordinates)) if extents else ()


def conditions(candidates: Iterable[Index]) -> tuple[Index, ...]:
    """Those of the conditions `index >= 0` that are not known to hold, each once."""
    return tuple(dict.fromkeys([index for index in candidates if not index.nonnegative]))


def within(index: Index, extent: Index | int) -> tuple[Index, ...]:
    """The conditions under which `index` is in `range(extent)`."""
    return conditions((index, extent - 1 - index))


def bounds(where: Iterable[Index], position: int) -> tuple[list[Index], list[Index]]:
    """The starts and the stops that these conditions set for an axis on which they step evenly."""
    starts, stops = [], []
    for condition in where:
        stride, rest = condition.stride(position), condition.substitute({position: ZERO})
        assert stride is not None and stride.constant, f"{condition} is no bound on d{position}"
        if stride.constant > 0:
            starts.append((-rest).ceil_div(stride))
        else:
            stops.append(rest // -stride + 1)
    return starts, stops


def is_bound(condition: Index, position: int) -> bool:
    return bool((condition.stride(position) or ZERO).constant)


def at_best(condition: Index, positions: Iterable[int]) -> Index | None:
    """The greatest value of `condition` as these axes vary, if it steps evenly on each."""
    for position in condition.axes.intersection(positions):
        if not is_bound(condition, position):
            return None
        atom = next(a for a in condition.parts if isinstance(a, Axis) and a.position == position)
        rising = condition.parts[atom].nonnegative
        condition = condition.substitute({position: atom.extent - 1 if rising else ZERO})
    return condition


def _is_nonnegative(atom: Atom) -> bool:
    return not isinstance(atom, Quotient) or atom.dividend.nonnegative


def _limit(atom: Atom) -> int | None:
    if isinstance(atom, Quotient):
        limit = atom.dividend.limit
        return None if limit is None else limit // (atom.divisor.constant or 1)
    return atom.limit if isinstance(atom, Size) else None


@cached_for_a_compile
def _sorted(terms: tuple[tuple[Monomial, int], ...]) -> Index:
    kept = [term for term in terms if term[1]]
    if len(kept) > 1:
        kept.sort(key=lambda term: (-len(term[0]), [_order(atom) for atom in term[0]]))
    return _canonical(tuple(kept))


@cached_for_a_compile
def _canonical(terms: tuple[tuple[Monomial, int], ...]) -> Index:
    index = object.__new__(Index)
    index.terms, index.offset = terms, terms[-1][1] if terms and not terms[-1][0] else 0
    index.constant = None if terms and terms[0][0] else index.offset
    index._hash = hash(terms if index.constant is None else index.constant)
    return index


@cached_for_a_compile
def _atom(atom: Atom) -> Index:
    return Index({(atom,): 1})


@cached_for_a_compile
def _constant(value: int) -> Index:
    return Index({(): int(value)})


@cached_for_a_compile
def _axis(position: int, extent: Index) -> Index:
    return ZERO if extent == 1 else Index.of(Axis(position, extent))


@cached_for_a_compile
def _subtract(left: Index, right: Index | int) -> Index:
    return left + -right


@cached_for_a_compile
def _remainder(dividend: Index, divisor: Index | int) -> Index:
    return dividend - dividend // divisor * divisor


@cached_for_a_compile
def _multiply(left: Index, right: Index | int) -> Index:
    right = Index.of(right)
    if left.axes and right.axes:
        raise ValueError(f"an index cannot multiply two axes: ({left}) * ({right})")
    terms: dict[Monomial, int] = defaultdict(int)
    for atoms, scale in left.terms:
        for others, other_scale in right.terms:
            terms[tuple(sorted(atoms + others, key=_order))] += scale * other_scale
    return Index(terms)


@cached_for_a_compile
def _substitute(index: Index, replacements: tuple[tuple[int, Index], ...]) -> Index:
    axes = dict(replacements)

    def replaced(atom: Axis | Quotient | None) -> Index:
        if isinstance(atom, Quotient):
            return atom.dividend.substitute(axes) // atom.divisor
        return ONE if atom is None else axes.get(atom.position, Index.of(atom))

    return total(replaced(atom) * scale for atom, scale in index.parts.items())


def _split(index: Index, divisor: Index) -> tuple[Index, Index]:
    """`whole` and `rest` such that `index == whole * divisor + rest`."""
    if divisor.constant is not None:
        whole = Index({atoms: scale // divisor.constant for atoms, scale in index.terms})
    else:
        whole = total(
            times * (1 if atom is None else Index.of(atom))
            for atom, scale in index.parts.items()
            if (times := scale.exact_div(divisor)) is not None
        )
    return whole, index - whole * divisor


@cached_for_a_compile
def _floor_divide(dividend: Index, divisor: Index | int) -> Index:
    divisor = Index.of(divisor)
    if divisor == 0:
        return ZERO  # only an empty tensor divides by zero, and it has no element to find
    if divisor.constant is not None and divisor.constant < 0:
        return -dividend // -divisor
    whole, rest = _split(dividend, divisor)
    if rest == 0 or rest.below(divisor):
        return whole
    for atom, scale in rest.parts.items():
        factor = scale
        if scale.constant is not None and divisor.constant is not None:
            factor = Index.of(math.gcd(scale.constant, divisor.constant))
        if atom is None or factor == 1 or not factor.nonnegative:
            continue
        if (cofactor := divisor.exact_div(factor)) is not None:
            high, low = _split(rest, factor)
            if low.below(factor) and cofactor != 1:
                return whole + high // cofactor
    for atoms, coefficient in rest.terms:
        if coefficient == 1 and len(atoms) == 1 and isinstance(inner := atoms[0], Quotient):
            others = (rest - Index.of(inner)) * inner.divisor
            if not others.quotients:
                return whole + (inner.dividend + others) // (inner.divisor * divisor)
    return whole + Index.of(Quotient(rest, divisor))


ZERO, ONE = Index.of(0), Index.of(1)
