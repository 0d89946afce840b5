"""Hardware as data. The shared passes read these rows, and never a name."""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import cache, cached_property, reduce

from npucc.dialects import cpus
from npucc.dialects.ascend import chip as ascend
from npucc.dialects.dot_products import DOT_PRODUCTS
from npucc.dialects.dtypes import DType
from npucc.dialects.hardware import GLOBAL, Core, Link, MatrixUnit, Memory

EXACT_MATH = frozenset({"sqrt", "floor", "ceil", "round", "trunc"})
SETTINGS = (
    *("cores", "vector_bytes", "registers", "scratchpad_bytes", "nearest_bytes", "alignment"),
    *("farthest_bytes", "burst_bytes", "launch_cycles", "step_cycles", "megahertz"),
    *(*DOT_PRODUCTS, "plain_units"),
)
"""The numbers that can be changed in a target's name. A dot product's name adds that unit."""

_NARROWEST_VECTOR = 16


@dataclass(frozen=True)
class Target:
    backend: str
    """What turns its tile kernels into code, and what an artifact calls it."""
    chip: str
    """The name that its code generator knows it by."""
    kinds: tuple[Core, ...]
    """The first runs everything but matrix products."""
    memories: tuple[Memory, ...]
    links: tuple[Link, ...]
    units: tuple[MatrixUnit, ...]
    megahertz: int
    burst_bytes: int
    """The length of a contiguous run at which global memory reaches half of its bandwidth."""
    run_bytes: int
    """The length beyond which a run gains little."""
    launch_cycles: int
    """What it takes to start all the cores on a kernel and wait for them."""
    solo_cycles: int
    """What it takes to start only one."""
    step_cycles: int
    """What it takes to start one op on one tile."""
    native_math: frozenset[str] = EXACT_MATH
    refused_dtypes: frozenset[DType] = frozenset()
    spare_bytes: int = 0
    """What must be left free after each buffer in global memory."""
    architecture: str = ""
    """That of the host whose own cores run the code; empty for an accelerator."""
    features: tuple[str, ...] = ()
    """What any code may use beyond that architecture's baseline, as LLVM names it."""
    plain_units: int = 0
    """If set, plain code stands in for its units' own instructions, so that any host runs them."""
    name: str = ""
    """Its entry in `TARGETS`."""
    settings: tuple[tuple[str, int], ...] = ()
    """How it differs from that."""

    @property
    def core(self) -> Core:
        return self.kinds[0]

    @cached_property
    def scratchpad(self) -> Memory:
        return self.memory(self.core.scratchpad)

    @cached_property
    def bytes_per_cycle(self) -> float:
        """One core's share of the global memory's bandwidth."""
        return self.rate(GLOBAL, self.core.scratchpad)

    def kind(self, name: str) -> Core:
        return next(each for each in self.kinds if each.name == name)

    def memory(self, name: str) -> Memory:
        return next(each for each in self.memories if each.name == name)

    def rate(self, source: str, destination: str) -> float:
        """Bytes per cycle from one memory to another; zero if no link joins them."""
        ends = source, destination
        return next((x.bytes_per_cycle for x in self.links if (x.source, x.destination) == ends), 0)

    def unit(
        self, operands: Collection[DType], sums: DType, nibbles: bool = False, short: bool = False
    ) -> MatrixUnit | None:
        """The fastest unit that takes these dtypes. With `nibbles`, the unsigned is below 16.

        With `short`, the signed one has seven bits.
        """
        fitting = [u for u in self.units if u.sums is sums and u.takes(operands, nibbles, short)]
        return min(fitting, key=lambda unit: unit.cycles_per_product, default=None)

    def cache_of(self, unit: MatrixUnit) -> str:
        """The memory, nearer than the global one, through which the unit's core and the vector
        cores can pass data both ways; empty if there is none."""
        near = self.core.scratchpad
        for via in (memory.name for memory in self.memories):
            ways = (unit.sums_in, via), (via, near), (near, via), (via, unit.operands_in)
            if all(self.rate(*way) for way in ways):
                return via
        return ""

    def set(self, **numbers: int) -> Target:
        """This target with some of `SETTINGS` changed."""
        target = self
        for name, value in numbers.items():
            target = _with_setting(target, name, value)
        return replace(target, settings=tuple((dict(self.settings) | numbers).items()))

    def __hash__(self) -> int:
        return hash((self.backend, self.chip, self.settings))

    def __str__(self) -> str:
        """The text that `parse` turns back into this target."""
        return ",".join([self.name, *(f"{setting}={value}" for setting, value in self.settings)])

    @staticmethod
    def parse(text: str) -> Target:
        """A target's name, then any settings to change: `cpu,scratchpad_bytes=4096`."""
        name, *settings = text.split(",")
        if name != "cpu" and name not in TARGETS and name not in _with_installed_targets():
            raise ValueError(f"unknown target {name!r}: choose from cpu, {', '.join(TARGETS)}")
        target = host() if name == "cpu" else TARGETS[name]
        for field, _, value in (setting.partition("=") for setting in settings):
            if field not in SETTINGS or not value.isdecimal() or not int(value):
                raise ValueError(
                    f"{field}={value} does not set a target's field to a positive int: "
                    f"choose from {', '.join(SETTINGS)}"
                )
            target = target.set(**{field: int(value)})
        return target


def _with_installed_targets() -> Collection[str]:
    """Each entry point names a module that registers a back end as it is imported."""
    from importlib.metadata import entry_points  # which takes 15 ms

    for entry_point in entry_points(group="npucc.backends"):
        entry_point.load()
    return TARGETS


def _with_setting(target: Target, name: str, value: int) -> Target:
    core = target.core
    if name in DOT_PRODUCTS:
        return _with_dot_product(target, name)
    if name == "vector_bytes" and (value < _NARROWEST_VECTOR or value.bit_count() > 1):
        raise ValueError(f"vector_bytes={value} is not a power of two from {_NARROWEST_VECTOR} up")
    if name == "cores":
        scaled = (replace(k, count=max(1, k.count * value // core.count)) for k in target.kinds)
        return replace(target, kinds=tuple(scaled))
    if name in ("scratchpad_bytes", "nearest_bytes", "farthest_bytes", "alignment"):
        old = target.memory(core.nearest if name == "nearest_bytes" else core.scratchpad)
        old = target.memories[-1] if name == "farthest_bytes" else old
        new = replace(old, alignment=value) if name == "alignment" else replace(old, capacity=value)
        return replace(target, memories=tuple(new if m is old else m for m in target.memories))
    if name not in ("vector_bytes", "registers"):
        return replace(target, **{name: value})  # type: ignore[arg-type]

    def resized(unit: MatrixUnit) -> MatrixUnit:
        """A unit of the vector core is made of its registers."""
        if name == "vector_bytes":
            return replace(unit, n=max(1, unit.n * value // core.vector_bytes))
        across = unit.block[1] * value // (core.registers or value)
        return replace(unit, block=(unit.block[0], max(1, across)))

    kinds = replace(core, **{name: value}), *target.kinds[1:]  # type: ignore[arg-type]
    units = tuple(resized(unit) if unit.core == core.name else unit for unit in target.units)
    return replace(target, kinds=kinds, units=units)


def _with_dot_product(target: Target, name: str) -> Target:
    """Its sums fill the registers as those of a multiply-add do."""
    row, like = DOT_PRODUCTS[name], target.unit([DType.F32], DType.F32)
    if like is None or like.core != target.core.name:
        raise ValueError(f"{name} is an instruction of a CPU, which {target.backend} is not")
    sums = row.operands.compute
    k = sums.bytes // row.operands.bytes
    unit = replace(like, name=name, operands=row.operands, sums=sums, k=k, cycles=row.cycles)
    unit = replace(unit, mixed_signs=row.mixed_signs, deepest=like.deepest * k)
    unit = replace(unit, nibbles=row.nibbles, short=row.short, longest_group=row.longest_group)
    unit = replace(unit, block=(like.block[0] - row.spared_rows, like.block[1]))
    return replace(target, units=(*(each for each in target.units if each.name != name), unit))


def _cpu(level: cpus.Baseline) -> Target:
    target = Target(
        backend="cpu",
        chip=level.chip,
        kinds=(level.core,),
        memories=cpus.CACHES,
        links=cpus.LINKS,
        units=level.units,
        megahertz=3000,
        burst_bytes=256,
        run_bytes=2048,
        launch_cycles=3000,
        solo_cycles=40,
        step_cycles=40,
        native_math=EXACT_MATH | {"copysign", "usually", *level.math},
        refused_dtypes=level.refused_dtypes,
        architecture=level.architecture,
        features=level.features,
    )
    return reduce(_with_dot_product, level.dot_products(level.features), target)


def _ascend(name: str) -> Target:
    chip = ascend.CHIPS[name]
    return Target(
        backend="ascend910b",
        chip=name,
        kinds=chip.kinds,
        memories=chip.memories,
        links=chip.links,
        units=chip.units,
        megahertz=chip.megahertz,
        burst_bytes=ascend.SECTOR,
        run_bytes=ascend.SECTOR,
        launch_cycles=chip.launch_cycles(chip.kinds[0].count),
        solo_cycles=chip.launch_cycles(1),
        step_cycles=ascend.STEP_CYCLES,
        native_math=EXACT_MATH | {"exp", "log"},
        refused_dtypes=frozenset({DType.F64}),
        spare_bytes=32,  # as aclrtMalloc asks of memory that is cut up
    )


TARGETS: dict[str, Target] = {}


def add_targets(targets: Mapping[str, Target]) -> None:
    TARGETS.update({name: replace(target, name=name) for name, target in targets.items()})


add_targets({name: _cpu(level) for name, level in cpus.LEVELS.items()})
add_targets({"ascend910b": _ascend("Ascend910B2")})
add_targets({chip.lower(): _ascend(chip) for chip in ascend.CHIPS})


@cache
def host() -> Target:
    """This machine, with every unit that it has."""
    level, dot_products = cpus.host_level()
    return TARGETS[level].set(cores=os.cpu_count() or 1, **dict.fromkeys(dot_products, 1))
