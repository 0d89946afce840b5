"""Everything that a compiled model consists of, and its file. See docs/artifact-format.md."""

import functools
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np

from npucc.runtime import container, manifest
from npucc.runtime.errors import ArtifactVersionError, CorruptArtifactError, MissingMethodError
from npucc.runtime.files import PathLike
from npucc.runtime.migration import migrate
from npucc.runtime.plan import Plan
from npucc.runtime.signature import Signature
from npucc.runtime.zeros import Contents, Zeros

DEFAULT_METHOD = "forward"
"""The name of a lone model's method, and the one that a call of the program itself takes."""


@dataclass(frozen=True)
class StatePlace:
    """Where a buffer starts: in which of the artifact's `state`, and how many bytes into it."""

    storage: int
    offset: int


@dataclass(frozen=True)
class CompiledMethod:
    """A call takes the first of `plans` whose ranges hold its sizes.

    All have the same free sizes, and the same inputs and outputs in the same layouts.
    """

    name: str
    signature: Signature
    plan: Plan
    """The general one."""
    constants: tuple[tuple[int, ...], ...]
    """For each of `plans`, the key in the artifact's `constants` of each of its own."""
    state: tuple[StatePlace, ...] = ()
    """For each of `signature.state`."""
    narrower_plans: tuple[Plan, ...] = manifest.extension(())
    precision: str = manifest.extension("")
    """What it was reduced to, if it was: bf16, f16, int8 or int4."""
    kept_modules: tuple[str, ...] = manifest.extension(())
    """The names of those that were not."""

    @property
    def plans(self) -> tuple[Plan, ...]:
        return *self.narrower_plans, self.plan

    def with_files(self, change: Callable[[str, Any], Any]) -> "CompiledMethod":
        """With `change(name, contents)` as the contents of each file of each kernel."""
        plans = []
        for plan in self.plans:
            kernels = (
                replace(
                    each, files={name: change(name, x) for name, x in sorted(each.files.items())}
                )
                for each in plan.kernels
            )
            plans.append(replace(plan, kernels=tuple(kernels)))
        return replace(self, plan=plans[-1], narrower_plans=tuple(plans[:-1]))


@dataclass(frozen=True)
class _Rest:
    """What a manifest has beside the fields of its first method.

    There, the `files` of a kernel hold the names of entries in place of their bytes.
    """

    zeros: Mapping[str, int]
    """The length of each entry that the file leaves out, since it has only zeros."""
    other_methods: tuple[CompiledMethod, ...] = manifest.extension(())
    is_seeded: bool = manifest.extension(False)


@dataclass(frozen=True)
class Artifact:
    """Methods, and what they share. Nothing ever writes to it."""

    methods: tuple[CompiledMethod, ...]
    constants: Mapping[int, Contents]
    state: tuple[Contents, ...] = ()
    """The first contents of each storage that a method writes."""
    is_seeded: bool = False
    """Whether `state` holds a generator that goes on from the user's seed."""

    @property
    def weight_bytes(self) -> int:
        return sum(each.nbytes for each in self.constants.values() if not isinstance(each, Zeros))

    @property
    def default_method(self) -> str:
        return self.methods[0].name if len(self.methods) == 1 else DEFAULT_METHOD

    def method(self, name: str | None = None) -> CompiledMethod:
        """With no name, the one that a call of the program takes."""
        wanted = self.default_method if name is None else name
        if found := [each for each in self.methods if each.name == wanted]:
            return found[0]
        names = ", ".join(repr(each.name) for each in self.methods)
        if name is None:
            raise MissingMethodError(
                f"the program has several methods, so choose one of {names}: "
                "as program[name], or in a command with --method"
            )
        raise MissingMethodError(f"the program has no method {name!r}, only {names}")

    def save(self, path: PathLike) -> None:
        files: dict[bytes, str] = {}

        def entry(name: str, code: bytes) -> str:
            return files.setdefault(code, f"kernels/{len(files)}/{name}")

        first, *others = (each.with_files(entry) for each in self.methods)
        data = {f"constants/{key}": each for key, each in sorted(self.constants.items())}
        data |= {f"state/{position}": each for position, each in enumerate(self.state)}
        zeros = {name: each.nbytes for name, each in data.items() if isinstance(each, Zeros)}
        rest = _Rest(zeros, tuple(others), self.is_seeded)
        described = manifest.to_json(first) | manifest.to_json(rest)
        entries: dict[str, bytes | np.ndarray] = {
            "manifest": json.dumps(described, separators=(",", ":"), sort_keys=True).encode(),
            **{name: code for code, name in files.items()},
            **{name: each for name, each in data.items() if not isinstance(each, Zeros)},
        }
        container.write(path, entries)

    @classmethod
    def read(cls, path: PathLike, mapped: bool = False) -> "Artifact":
        """Runs none of the file's code. If `mapped`, the constants stay in the file."""
        version, entries = container.read(path, mapped)
        code = functools.cache(lambda entry: entries[entry].tobytes())
        try:
            data = migrate(version, json.loads(entries["manifest"].tobytes()), entries)
            beside = {each.name: data.pop(each.name) for each in fields(_Rest) if each.name in data}
            first, rest = (
                manifest.from_json(CompiledMethod, data),
                manifest.from_json(_Rest, beside),
            )
            methods = [x.with_files(lambda _, at: code(at)) for x in (first, *rest.other_methods)]
            found: dict[str, Contents] = {name: Zeros(n) for name, n in rest.zeros.items()}
            found.update(entries)
            keys = {key for each in methods for some in each.constants for key in some}
            storages = {place.storage for each in methods for place in each.state}
            return cls(
                tuple(methods),
                {key: found[f"constants/{key}"] for key in sorted(keys)},
                tuple(found[f"state/{position}"] for position in range(len(storages))),
                rest.is_seeded,
            )
        except manifest.UnknownField as field:
            raise ArtifactVersionError(
                f"{path} uses {str(field)!r}, which this release of npucc lacks; upgrade npucc"
            ) from None
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise CorruptArtifactError(f"{path} has a malformed manifest: {error!r}") from error
