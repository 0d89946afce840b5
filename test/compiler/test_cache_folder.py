"""The cache's files are private and bounded, and a fault among them is only a miss."""

import hashlib
import os
import resource
import stat
from concurrent.futures import ThreadPoolExecutor

import pytest

from npucc.compiler import cache
from npucc.compiler.cache import folder
from npucc.dialects.targets import host


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("NPUCC_CACHE", str(tmp_path / "a cache"))
    return tmp_path / "a cache"


def is_hit(key=1, value=b"code"):
    computed = []
    assert (
        cache.remembered("test", host(), lambda: key, lambda: computed.append(1) or value) == value
    )
    return not computed


def files(root):
    return [path for path in root.rglob("*") if path.is_file()]


def test_the_folder_is_the_users_own_unless_it_is_named(monkeypatch, tmp_path, root):
    assert folder.chosen() == root
    monkeypatch.setenv("NPUCC_CACHE", "")
    assert folder.chosen() is None
    assert not is_hit() and not is_hit()
    monkeypatch.delenv("NPUCC_CACHE")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", "relative")
    assert folder.chosen() == tmp_path / ".cache" / "npucc"
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "other"))
    assert not is_hit() and is_hit()
    assert len(files(tmp_path / "other" / "npucc")) == 1


def test_nothing_is_open_to_others_whatever_the_umask(root):
    before = os.umask(0)
    try:
        is_hit()
    finally:
        os.umask(before)
    assert {stat.S_IMODE(x.stat().st_mode) for x in (root, *root.rglob("*"))} == {0o600, 0o700}


@pytest.mark.parametrize("depth", range(3))
def test_what_another_user_could_have_written_is_not_read(root, depth):
    assert not is_hit() and is_hit()
    (entry,) = files(root)
    place = (entry, *entry.parents)[depth]
    place.chmod(place.stat().st_mode | stat.S_IWGRP)
    assert not is_hit()


def test_what_another_user_owns_is_not_read(root, monkeypatch):
    is_hit()
    (own,) = root.iterdir()
    other = os.geteuid() + 1
    own.rename(root / f"entries-{other}")
    monkeypatch.setattr(os, "geteuid", lambda: other)
    assert not is_hit() and not is_hit()


def test_a_link_is_not_followed(root):
    is_hit()
    (own,) = root.iterdir()
    own.symlink_to(own.rename(root / "moved"))
    assert not is_hit()


@pytest.mark.parametrize("damage", [lambda x: b"", lambda x: x[:-1], lambda x: x[:-9] + bytes(9)])
def test_a_damaged_entry_is_replaced(root, damage):
    is_hit()
    (entry,) = files(root)
    entry.write_bytes(damage(entry.read_bytes()))
    assert not is_hit() and is_hit()


def test_an_entry_is_right_only_under_its_own_name(root):
    is_hit(1, b"one")
    (first,) = files(root)
    is_hit(2, b"two")
    (second,) = set(files(root)) - {first}
    second.write_bytes(first.read_bytes())
    assert not is_hit(2, b"two")


def test_a_full_disk_leaves_no_draft(root):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (16, limits[1]))
    try:
        hits = is_hit(), is_hit()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert hits == (False, False) and not files(root)


def test_a_folder_that_cannot_be_made_costs_only_time(root):
    root.write_text("a file")
    assert not is_hit() and not is_hit()
    assert root.read_text() == "a file"


def test_the_least_recently_used_go_and_nothing_that_is_not_ours(root, monkeypatch):
    monkeypatch.setattr(folder, "MOST_BYTES", 256 * 3 * 4096)
    names = ["00" + hashlib.sha256(bytes([n])).hexdigest()[2:] for n in range(5)]
    for age, name in enumerate(names[:3]):
        folder.write(root, name, b"code")
        os.utime(entry := next(root.rglob(name)), (age, age))
    entry.with_name("notes.txt").write_text("mine")
    folder.read(root, names[0])
    folder.write(root, names[3], b"code")
    assert {x.name for x in files(root)} == {names[0], names[2], names[3], "notes.txt"}
    with pytest.raises(ValueError, match="too large"):
        folder.write(root, names[4], os.urandom(4 * 4096))


def test_writers_that_race_and_evict_give_each_key_its_own_value(root, monkeypatch):
    monkeypatch.setattr(folder, "_SHARD_DIGITS", 1)
    monkeypatch.setattr(folder, "MOST_BYTES", 16 * 4096)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda n: is_hit(n // 4 % 40, bytes([n // 4 % 40]) * 999), range(320)))
    assert all(len(path.name) == 64 for path in files(root))
