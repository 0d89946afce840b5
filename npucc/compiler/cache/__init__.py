"""The compile cache on disk. See docs/cache.md.

An entry is a pickle, and holds native code anyway: `folder` sees to it that only its user wrote it.
"""

import logging
import os
import pickle
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, TypeVar

import torch

from npucc.compiler.cache import folder, keys, pickles
from npucc.compiler.cache.pickles import Reduce
from npucc.dialects.targets import Target
from npucc.passes import lowering
from npucc.passes.backend import is_registered
from npucc.passes.runner import DUMP_VARIABLE

Result = TypeVar("Result")

logger = logging.getLogger("npucc.cache")


@dataclass(frozen=True)
class Entry:
    """A place in the cache. Whatever goes wrong with it is a miss."""

    root: Path
    kind: str
    digest: str

    @classmethod
    def of(cls, kind: str, target: Target, key: Callable[[], Any]) -> Self | None:
        """None if the cache is off, or cannot tell all that the result depends on."""
        if os.environ.get(DUMP_VARIABLE) or torch.compiler.config.force_disable_caches:
            return None
        try:
            if (root := folder.chosen()) is None:
                return None
            if is_registered(target.backend):
                raise keys.Unknowable(f"the back end {target.backend} is not npucc's own")
            return cls(root, kind, keys.digest(kind, keys.installation(), target, key()))
        except (keys.Unknowable, OSError) as error:
            logger.debug("no key for a %s: %s", kind, error)
            return None

    def read(self) -> Any:
        """None for a miss."""
        try:
            value = pickle.loads(folder.read(self.root, self.digest))
        except Exception as error:
            logger.debug("miss of %s %s: %r", self.kind, self.digest, error)
            return None
        logger.debug("hit of %s %s", self.kind, self.digest)
        return value

    def write(self, value: Any, reduce: Reduce | None = None) -> None:
        try:
            keys.installation()  # the compile may have imported a file that was just edited
            if (data := self.pickled(value, reduce)) is not None:
                folder.write(self.root, self.digest, data)
        except Exception as error:
            logger.debug("cannot keep %s %s: %r", self.kind, self.digest, error)

    def pickled(self, value: Any, reduce: Reduce | None = None) -> bytes | None:
        try:
            return pickles.dumps(value, reduce)
        except Exception as error:
            logger.debug("cannot pickle %s %s: %r", self.kind, self.digest, error)
            return None


def remembered(
    kind: str, target: Target, key: Callable[[], Any], compute: Callable[[], Result]
) -> Result:
    """`compute()`, which depends only on npucc's own code, the target and what `key` gives."""
    entry = Entry.of(kind, target, key)
    if entry is None or (result := entry.read()) is None:
        result = compute()
        if entry is not None:
            entry.write(result)
    return result


def require_plain_lowering() -> None:
    """For the key of a whole graph. A kernel's needs none of this, since its IR is the key."""
    if lowering.LOWERINGS != lowering.BUILT_IN:
        raise keys.Unknowable("a lowering is not npucc's own, and may depend on anything")
    if logging.getLogger("npucc.fusion").isEnabledFor(logging.DEBUG):
        raise keys.Unknowable("the log of fusion is wanted")
