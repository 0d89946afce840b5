"""The cache's files: private to their user, checksummed, and bounded in size.

Writers need no lock. A file appears whole, by a rename, and equal names have equal meanings.
"""

import contextlib
import functools
import hashlib
import os
import re
import stat
import zlib
from collections.abc import Iterator
from pathlib import Path

VARIABLE = "NPUCC_CACHE"
MOST_BYTES = 1 << 30

# Each shard keeps to its part of the bound, so that a write looks at only a few files.
_SHARD_DIGITS = 2
_BLOCK_BYTES = 4096
_CHECKSUM_BYTES = 32
_OURS = re.compile(r"[0-9a-f]{64}(\.[0-9a-f]{16})?")  # an entry, or a draft of one
_OTHERS = stat.S_IRWXG | stat.S_IRWXO


def chosen() -> Path | None:
    """None if the cache is off."""
    if (named := os.environ.get(VARIABLE)) is not None:
        return Path(os.path.expanduser(named)).absolute() if named else None
    homes = os.environ.get("XDG_CACHE_HOME", ""), os.path.expanduser("~/.cache")
    return next((Path(home, "npucc") for home in homes if os.path.isabs(home)), None)


def read(root: Path, digest: str) -> bytes:
    """Raises unless the entry is there, whole, and out of every other user's reach."""
    with _shard(root, digest, create=False) as shard, _opened(digest, os.O_RDONLY, shard) as file:
        data = os.read(file, min(os.fstat(file).st_size, _shard_bytes()))
        with contextlib.suppress(OSError):  # a disk that is read-only still gives hits
            os.utime(file)
    checksum, packed = data[:_CHECKSUM_BYTES], data[_CHECKSUM_BYTES:]
    if checksum != _checksum(digest, packed):
        raise ValueError("the entry is damaged")
    return zlib.decompress(packed)


def write(root: Path, digest: str, data: bytes) -> None:
    """There is no sync: what a crash tears fails its checksum."""
    packed = zlib.compress(data, level=1)
    data, draft = _checksum(digest, packed) + packed, f"{digest}.{os.urandom(8).hex()}"
    if (room := _shard_bytes() - _on_disk(len(data))) < 0:
        raise ValueError("the entry is too large")
    with _shard(root, digest, create=True) as shard:
        _trim(shard, room)
        private = functools.partial(os.open, mode=0o600, dir_fd=shard)
        try:
            with open(draft, "xb", opener=private) as file:
                file.write(data)
            os.replace(draft, digest, src_dir_fd=shard, dst_dir_fd=shard)
        finally:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(draft, dir_fd=shard)


def _checksum(digest: str, packed: bytes) -> bytes:
    """With the name, so that a file is right only in its own place."""
    return hashlib.sha256(digest.encode() + packed).digest()


def _shard_bytes() -> int:
    return MOST_BYTES // 16**_SHARD_DIGITS


def _on_disk(nbytes: int) -> int:
    return -(-nbytes // _BLOCK_BYTES) * _BLOCK_BYTES


def _trim(shard: int, room: int) -> None:
    """Keep the most recently used files that fit."""
    found = []
    for name in filter(_OURS.fullmatch, os.listdir(shard)):
        with contextlib.suppress(FileNotFoundError):  # another writer was quicker
            status = os.stat(name, dir_fd=shard, follow_symlinks=False)
            found.append((status.st_mtime_ns, _on_disk(status.st_size), name))
    for _, nbytes, name in sorted(found, reverse=True):
        if (room := room - nbytes) < 0:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(name, dir_fd=shard)


@contextlib.contextmanager
def _shard(root: Path, digest: str, create: bool) -> Iterator[int]:
    """Each user has a folder of their own, so `root` may be shared, or hold other things."""
    own, name = root / f"entries-{os.geteuid()}", digest[:_SHARD_DIGITS]
    if create:
        root.mkdir(mode=0o700, parents=True, exist_ok=True)
        own.mkdir(mode=0o700, exist_ok=True)
    with _opened(own, os.O_DIRECTORY) as entries:
        if create:
            with contextlib.suppress(FileExistsError):
                os.mkdir(name, 0o700, dir_fd=entries)
        with _opened(name, os.O_DIRECTORY, entries) as shard:
            yield shard


@contextlib.contextmanager
def _opened(path: Path | str, flags: int, inside: int | None = None) -> Iterator[int]:
    """It is checked once it is open, so that nobody can swap it in between."""
    descriptor = os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=inside)
    try:
        status = os.fstat(descriptor)
        if status.st_uid != os.geteuid() or status.st_mode & _OTHERS:
            raise PermissionError(f"{path} is not private to this user")
        yield descriptor
    finally:
        os.close(descriptor)
