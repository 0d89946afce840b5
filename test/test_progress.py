"""Long work shows on a terminal, and nowhere else."""

import contextlib
import os
import select
import sys
import threading

import pytest
import torch

import npucc
from npucc import progress
from npucc.compiler import planning


@contextlib.contextmanager
def terminal():
    """Gives a function that reads it until a text has come."""
    screen, device = os.openpty()

    def until(wanted):
        shown = ""
        while wanted not in shown:
            assert select.select([screen], [], [], 60)[0], shown
            shown += os.read(screen, 1).decode()
        return shown

    with open(device, "w") as stream, contextlib.redirect_stderr(stream):
        yield until
    os.close(screen)


@pytest.mark.parametrize("door", ["aot", "dynamo"])
def test_a_compile_shows_its_kernels_and_erases_the_line(door, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0)
    lines, build = [], planning.compile_kernel
    with terminal() as until:
        monkeypatch.setattr(
            planning, "compile_kernel", lambda *args: lines.append(until("0/1")) or build(*args)
        )
        if door == "aot":
            npucc.compile(torch.neg, (torch.ones(3),))
        else:
            torch.compile(torch.neg, backend="npucc")(torch.ones(3))
        print("end", end="", file=sys.stderr, flush=True)
        assert until("end").endswith("\r\x1b[Kend")
    assert "npucc, " in lines[0] and "kernels [" in lines[0]
    assert not any("_draw" in thread.name for thread in threading.enumerate())


def test_short_work_shows_nothing(monkeypatch):
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 600)
    with terminal() as until:
        with pytest.raises(KeyError), progress.working("failing"):
            for _ in progress.counted(range(3), "steps"):
                raise KeyError
        print("end", end="", file=sys.stderr, flush=True)
        assert until("end") == "end"


def test_nothing_is_drawn_on_a_pipe_or_a_file(monkeypatch, capfd):
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0)
    npucc.compile(torch.neg, (torch.ones(3),))
    assert capfd.readouterr() == ("", "")
