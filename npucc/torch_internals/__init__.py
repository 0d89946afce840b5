"""torch's private API, one topic to a file, so that a new torch breaks this folder and no other.

Each file looks up what it needs as it is imported, inside `relying_on`.
"""

import contextlib
from collections.abc import Iterator

import torch

from npucc.runtime.errors import NpuccError


class TorchVersionError(NpuccError, ImportError):
    """The installed torch lacks something private that npucc uses."""


@contextlib.contextmanager
def relying_on(topic: str) -> Iterator[None]:
    try:
        yield
    except (ImportError, AttributeError) as error:
        raise TorchVersionError(
            f"npucc relies on torch's {topic}, which torch {torch.__version__} has changed "
            f"({error}). Install a torch that this npucc supports: `pip check` names the range."
        ) from error
