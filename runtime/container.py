"""The file under an artifact: named byte strings in safetensors form, aligned and checksummed.

The safetensors library aligns neither what it writes nor what it reads, hence this module.
"""

import json
import mmap
import os
import zlib
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from npucc.runtime.errors import ArtifactError, ArtifactVersionError, CorruptArtifactError
from npucc.runtime.files import PathLike, accessing, atomic_write
from npucc.runtime.memory import aligned_bytes
from npucc.runtime.plan import ALIGNMENT, aligned

FORMAT_VERSION = 2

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


def read(path: PathLike, mapped: bool = False) -> tuple[int, dict[str, np.ndarray]]:
    """The version, and the verified entries: read-only copies, or else `mapped` from the file."""
    with accessing(path) as name, open(name, "rb") as file:
        if not file.seekable():
            raise ArtifactError(f"{name} is a pipe, but an artifact must be a regular file")
        header = file.read(_LENGTH_BYTES)
        header += file.read(min(int.from_bytes(header, "little"), _MOST_HEADER_BYTES))
        version, spans = _parse(header, name)
        size, expected = os.fstat(file.fileno()).st_size, spans["checksum"].stop
        if size != expected:
            problem = "truncated" if size < expected else "damaged"
            raise CorruptArtifactError(f"{name} is {problem}: it has {size} bytes, not {expected}")
        if mapped:
            data = np.frombuffer(mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ), np.uint8)
        else:
            data = aligned_bytes(size)
        checksum = _read_blocks(file.fileno(), size - _CHECKSUM_BYTES, None if mapped else data)
        stored = os.pread(file.fileno(), _CHECKSUM_BYTES, size - _CHECKSUM_BYTES)
    # The header is compared too, in case another file was copied over this one meanwhile.
    if checksum != stored or data[: len(header)].tobytes() != header:
        raise CorruptArtifactError(f"{name} is damaged: its checksum does not match")
    data.flags.writeable = False
    return version, {entry: data[span] for entry, span in spans.items() if entry != "checksum"}


def _parse(head: bytes, name: str) -> tuple[int, dict[str, slice]]:
    try:
        header = json.loads(head[_LENGTH_BYTES:])
        metadata = header.pop("__metadata__")
        if metadata["format"] != "npucc":
            raise ValueError
        if (version := int(metadata["version"])) not in range(1, FORMAT_VERSION + 1):
            raise ArtifactVersionError(
                f"{name} has format version {version}, but this release of npucc reads "
                f"versions up to {FORMAT_VERSION}; upgrade npucc or compile the model again"
            )
        spans = {}
        for entry in {"checksum", *header}:
            start, stop = (len(head) + at for at in header[entry]["data_offsets"])
            spans[entry] = slice(start, stop)
        return version, spans
    except (AttributeError, KeyError, RecursionError, TypeError, ValueError):
        raise CorruptArtifactError(f"{name} is not an npucc artifact, or is damaged") from None


def _read_blocks(descriptor: int, nbytes: int, destination: np.ndarray | None) -> bytes:
    """The checksum of the very bytes that were read. With no destination, none stay resident."""
    starts = range(0, nbytes, _BLOCK_BYTES)
    threads = min(len(os.sched_getaffinity(0)), len(starts), _MOST_CHECKSUM_THREADS)
    checksums = [0] * len(starts)

    def check_share(thread: int) -> None:
        buffer = memoryview(bytearray(_BLOCK_BYTES))
        for block in range(thread, len(starts), threads):
            start, stop = starts[block], min(starts[block] + _BLOCK_BYTES, nbytes)
            data = buffer[: stop - start] if destination is None else destination[start:stop].data
            checksums[block] = zlib.crc32(data[: os.preadv(descriptor, [data], start)])

    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(check_share, range(threads)))
    return _combined(checksums)
