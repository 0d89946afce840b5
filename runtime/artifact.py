"""Everything that a compiled model consists of, and its file. See docs/artifact-format.md."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from npucc.runtime import container, manifest
from npucc.runtime.errors import ArtifactVersionError, CorruptArtifactError
from npucc.runtime.files import PathLike
from npucc.runtime.migration import migrate
from npucc.runtime.plan import Plan
from npucc.runtime.signature import Signature


@dataclass(frozen=True)
class _Manifest:
    plan: Plan
    """The `files` of its kernels hold the names of entries in place of their bytes."""
    signature: Signature


@dataclass(frozen=True)
class Artifact:
    """`constants` has the bytes of each of `plan.constants`, and `state` of `signature.state`."""

    plan: Plan
    signature: Signature
    constants: Mapping[int, np.ndarray]
    state: tuple[np.ndarray, ...]

    def save(self, path: PathLike) -> None:
        entries: dict[str, bytes | np.ndarray] = {}
        kernels = []
        for position, kernel in enumerate(self.plan.kernels):
            names: dict = {name: f"kernels/{position}/{name}" for name in sorted(kernel.files)}
            entries.update({entry: kernel.files[name] for name, entry in names.items()})
            kernels.append(replace(kernel, files=names))
        entries.update({f"constants/{each}": self.constants[each] for each in self.plan.constants})
        entries.update({f"state/{position}": data for position, data in enumerate(self.state)})
        described = _Manifest(replace(self.plan, kernels=tuple(kernels)), self.signature)
        text = json.dumps(manifest.to_json(described), separators=(",", ":"), sort_keys=True)
        container.write(path, {"manifest": text.encode(), **entries})

    @classmethod
    def read(cls, path: PathLike, mapped: bool = False) -> "Artifact":
        """Runs none of the file's code. If `mapped`, the constants stay in the file."""
        version, entries = container.read(path, mapped)
        try:
            migrate(version, data := json.loads(entries["manifest"].tobytes()), entries)
            described = manifest.from_json(_Manifest, data)
            plan, signature = described.plan, described.signature
            kernels = []
            for kernel in plan.kernels:
                files = {name: entries[str(at)].tobytes() for name, at in kernel.files.items()}
                kernels.append(replace(kernel, files=files))
            return cls(
                replace(plan, kernels=tuple(kernels)),
                signature,
                {buffer: entries[f"constants/{buffer}"] for buffer in plan.constants},
                tuple(entries[f"state/{position}"] for position in range(len(signature.state))),
            )
        except manifest.UnknownField as field:
            raise ArtifactVersionError(
                f"{path} uses {str(field)!r}, which this release of npucc lacks; upgrade npucc"
            ) from None
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise CorruptArtifactError(f"{path} has a malformed manifest: {error!r}") from error
