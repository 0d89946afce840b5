"""The file format under an artifact refuses anything but what was written."""

import os

import numpy as np
import pytest
import safetensors.numpy

from npucc.runtime import container
from npucc.runtime.errors import ArtifactError, ArtifactVersionError, CorruptArtifactError
from npucc.runtime.files import atomic_write

ENTRIES = {"first": b"abc", "empty": b"", 'odd "name"\n': bytes(range(70))}


@pytest.fixture
def path(tmp_path):
    container.write(path := tmp_path / "a file.npu", ENTRIES)
    return path


@pytest.mark.parametrize("mapped", [False, True])
def test_entries_come_back_aligned_and_read_only(path, mapped):
    _, entries = container.read(path, mapped)
    for name, data in ENTRIES.items():
        assert entries[name].tobytes() == data
        assert entries[name].ctypes.data % 64 == 0
    assert not entries["first"].flags.writeable


def test_it_is_a_safetensors_file(path):
    arrays = safetensors.numpy.load_file(path)
    assert {name: arrays[name].tobytes() for name in ENTRIES} == ENTRIES


def test_every_changed_byte_and_every_truncation_is_refused(path):
    data = path.read_bytes()
    for position in range(len(data)):
        changed = bytearray(data)
        changed[position] ^= 1 << position % 8
        for damaged in (changed, data[:position]):
            path.write_bytes(damaged)
            with pytest.raises(ArtifactError):
                container.read(path)


def test_damage_is_found_in_any_block_of_a_large_file(tmp_path):
    weights = np.random.default_rng(0).integers(0, 256, 5_000_000, np.uint8)
    container.write(path := tmp_path / "large.npu", {"weights": weights})
    np.testing.assert_array_equal(container.read(path)[1]["weights"], weights)
    data = path.read_bytes()
    for position in range(500_000, len(data), 1_000_000):
        path.write_bytes(data[:position] + bytes([data[position] ^ 1]) + data[position + 1 :])
        with pytest.raises(CorruptArtifactError, match="checksum"):
            container.read(path)


def test_appended_bytes_and_other_safetensors_files_are_refused(path):
    path.write_bytes(path.read_bytes() + b"\0")
    with pytest.raises(CorruptArtifactError, match="damaged"):
        container.read(path)
    safetensors.numpy.save_file({"weight": np.ones(3)}, path)
    with pytest.raises(CorruptArtifactError, match="not an npucc artifact"):
        container.read(path)


def test_a_newer_format_is_named(path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(container, "FORMAT_VERSION", 99)
        container.write(path, ENTRIES)
    with pytest.raises(ArtifactVersionError, match="version 99"):
        container.read(path)


def test_a_failed_write_leaves_the_old_file_and_no_other(path):
    before = path.read_bytes()
    with pytest.raises(KeyboardInterrupt), atomic_write(path) as file:
        file.write(b"half")
        raise KeyboardInterrupt
    assert path.read_bytes() == before
    assert os.listdir(path.parent) == [path.name]


def test_writing_over_a_file_keeps_its_readers_its_mode_and_its_links(path):
    entries, link = container.read(path, mapped=True)[1], path.with_name("link.npu")
    link.symlink_to(path)
    path.chmod(0o600)
    container.write(link, {"first": b"xyz"})
    assert entries["first"].tobytes() == b"abc"
    assert container.read(path)[1]["first"].tobytes() == b"xyz"
    assert path.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("kept", [0, 100, -2])
def test_a_file_that_is_cut_short_while_it_is_read_is_refused(path, monkeypatch, kept):
    length, preadv = kept % path.stat().st_size, os.preadv
    monkeypatch.setattr(os, "preadv", lambda *args: os.truncate(path, length) or preadv(*args))
    with pytest.raises(CorruptArtifactError):
        container.read(path)
