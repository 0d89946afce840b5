"""The file under an artifact: named byte strings in safetensors form, aligned and checksummed.

The safetensors library neither aligns what it writes nor maps what it reads, hence this module.
"""

import json
import mmap
import os
import zlib
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, BinaryIO

import numpy as np

from npucc.runtime.errors import ArtifactVersionError, CorruptArtifactError
from npucc.runtime.files import PathLike, atomic_write
from npucc.runtime.plan import ALIGNMENT, aligned

FORMAT_VERSION = 1

_LENGTH_BYTES = 8
_CHECKSUM_BYTES = 4
_BLOCK_BYTES = 1 << 20
_MOST_HEADER_BYTES = 100_000_000  # safetensors' own limit
_MOST_CHECKSUM_THREADS = 8


def write(path: PathLike, entries: Mapping[str, bytes | np.ndarray]) -> None:
    """Write flat bytes under each name. Equal entries give equal files."""
    pieces: dict[str, bytes | np.ndarray] = {}
    for position, (name, data) in enumerate(entries.items()):
        pieces[name] = data
        if padding := -len(data) % ALIGNMENT:
            pieces[f"padding/{position}"] = bytes(padding)
    lengths = {name: len(data) for name, data in pieces.items()} | {"checksum": _CHECKSUM_BYTES}
    with atomic_write(path) as file:
        blocks = _BlockChecksums()
        for data in (_header(lengths), *pieces.values()):
            file.write(view := np.frombuffer(data, np.uint8).data)
            blocks.update(view)
        file.write(_combined(blocks.values))


def _header(lengths: Mapping[str, int]) -> bytes:
    header: dict[str, Any] = {"__metadata__": {"format": "npucc", "version": str(FORMAT_VERSION)}}
    start = 0
    for name, length in lengths.items():
        header[name] = {"dtype": "U8", "shape": [length], "data_offsets": [start, start + length]}
        start += length
    text = json.dumps(header, separators=(",", ":")).encode()
    text = text.ljust(aligned(_LENGTH_BYTES + len(text)) - _LENGTH_BYTES)
    return len(text).to_bytes(_LENGTH_BYTES, "little") + text


class _BlockChecksums:
    """The CRC-32 of each block of a stream. Blocks let a reader check on many threads."""

    def __init__(self) -> None:
        self.values: list[int] = []
        self._room = 0

    def update(self, data: memoryview) -> None:
        while data:
            if not self._room:
                self.values.append(0)
                self._room = _BLOCK_BYTES
            head, data = data[: self._room], data[self._room :]
            self.values[-1] = zlib.crc32(head, self.values[-1])
            self._room -= len(head)


def _combined(checksums: list[int]) -> bytes:
    return zlib.crc32(np.array(checksums, "<u4").tobytes()).to_bytes(_CHECKSUM_BYTES, "little")


def read(path: PathLike) -> dict[str, np.ndarray]:
    """Verify the whole file, then map its entries read-only."""
    name = os.fspath(path)
    with open(path, "rb") as file:
        spans = dict(_spans(file, name))
        size, expected = os.fstat(file.fileno()).st_size, spans["checksum"].stop
        if size != expected:
            problem = "truncated" if size < expected else "damaged"
            raise CorruptArtifactError(f"{name} is {problem}: it has {size} bytes, not {expected}")
        data = np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)
        if _checksum(file.fileno(), size - _CHECKSUM_BYTES) != data[-_CHECKSUM_BYTES:].tobytes():
            raise CorruptArtifactError(f"{name} is damaged: its checksum does not match")
    return {entry: data[span] for entry, span in spans.items()}


def _spans(file: BinaryIO, name: str) -> Iterator[tuple[str, slice]]:
    length = int.from_bytes(file.read(_LENGTH_BYTES), "little")
    try:
        header = json.loads(file.read(min(length, _MOST_HEADER_BYTES)))
        metadata = header.pop("__metadata__")
        if metadata["format"] != "npucc":
            raise ValueError
        if (version := int(metadata["version"])) != FORMAT_VERSION:
            raise ArtifactVersionError(
                f"{name} has format version {version}, but this release of npucc reads "
                f"version {FORMAT_VERSION}; upgrade npucc or compile the model again"
            )
        for entry in {"checksum", *header}:
            start, stop = (_LENGTH_BYTES + length + at for at in header[entry]["data_offsets"])
            yield entry, slice(start, stop)
    except (AttributeError, KeyError, RecursionError, TypeError, ValueError):
        raise CorruptArtifactError(f"{name} is not an npucc artifact, or is damaged") from None


def _checksum(descriptor: int, nbytes: int) -> bytes:
    """Reads rather than maps, so that weights which a run never touches are never resident."""
    starts = range(0, nbytes, _BLOCK_BYTES)
    threads = min(len(os.sched_getaffinity(0)), len(starts), _MOST_CHECKSUM_THREADS)
    checksums = [0] * len(starts)

    def check_share(thread: int) -> None:
        buffer = memoryview(bytearray(_BLOCK_BYTES))
        for block in range(thread, len(starts), threads):
            data = buffer[: nbytes - starts[block]]
            os.preadv(descriptor, [data], starts[block])
            checksums[block] = zlib.crc32(data)

    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(check_share, range(threads)))
    return _combined(checksums)
