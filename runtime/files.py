"""Files: errors that name them, and writes that leave all of the new contents or all of the old."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from npucc.runtime.errors import FileError, FilePermissionError, InputError, MissingFileError

PathLike = str | os.PathLike[str]

_FILE_ERRORS = {FileNotFoundError: MissingFileError, PermissionError: FilePermissionError}


@contextmanager
def accessing(path: PathLike) -> Iterator[str]:
    """Gives the file's name, and turns the system's errors into `FileError`s that have it."""
    if not isinstance(path, str | bytes | os.PathLike):
        raise InputError(f"expected the path of a file, not {type(path).__name__}")
    name = os.fsdecode(path)
    if not name or "\0" in name:
        raise InputError(f"{name!r} is not the path of a file")
    try:
        yield name
    except BrokenPipeError:  # the reader's choice, which commands end quietly for
        raise
    except OSError as error:
        kind = _FILE_ERRORS.get(type(error), FileError)
        raise kind(error.errno, error.strerror or str(error), name) from None


@contextmanager
def atomic_write(path: PathLike) -> Iterator[BinaryIO]:
    with accessing(path) as name:
        if os.path.exists(name) and not os.path.isfile(name):  # a pipe, or /dev/null
            with open(name, "wb") as file:
                yield file
            return
        destination = Path(os.path.realpath(name))
        draft = destination.with_name(f".npucc-{os.urandom(8).hex()}")
        try:
            with draft.open("xb") as file:
                if destination.exists():
                    shutil.copymode(destination, draft)
                yield file
                file.flush()
                os.fsync(file.fileno())
            draft.replace(destination)
        finally:
            draft.unlink(missing_ok=True)
