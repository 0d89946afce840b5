"""Writes files so that a reader sees all of the new contents or all of the old."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

PathLike = str | os.PathLike[str]


@contextmanager
def atomic_write(path: PathLike) -> Iterator[BinaryIO]:
    destination = Path(path)
    if destination.exists() and not destination.is_file():  # a pipe, or /dev/null
        with destination.open("wb") as file:
            yield file
        return
    destination = destination.resolve()
    draft = destination.with_name(f".npucc-{os.urandom(8).hex()}")
    try:
        with draft.open("xb") as file:
            if destination.exists():
                shutil.copymode(destination, draft)
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(destination)
    except OSError as error:
        if error.filename == str(draft):
            error.filename = os.fspath(path)
        raise
    finally:
        draft.unlink(missing_ok=True)
