"""The native driver and its threads, with torch's OpenMP pool and without it."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest
from handmade import add_three

from npucc.runtime.errors import KernelError

PRELUDE = """
import os, sys, time
from concurrent.futures import ThreadPoolExecutor
import numpy as np

def exercise(function, rounds=100):
    for length in np.random.default_rng(0).integers(0, 3000, rounds):
        x = np.arange(length)
        assert np.array_equal(function(x), x + 3)

def in_child(action):
    if (child := os.fork()) == 0:
        action()
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
"""
WARM_OPENMP = "import torch; torch.set_num_threads(3); torch.ones(1 << 20).exp()"


def run_script(*parts):
    source = "\n".join([PRELUDE, *map(textwrap.dedent, parts)])
    environment = {**os.environ, "OMP_NUM_THREADS": "3", "OPENBLAS_NUM_THREADS": "1"}
    command = [sys.executable, "-c", source]
    subprocess.run(command, cwd=Path(__file__).parent, env=environment, check=True, timeout=120)


@pytest.mark.parametrize("cycles_per_tile", [1, 100_000])
@pytest.mark.parametrize("length", [0, 1, 2, 7, 1000, 100_003])
def test_every_tile_runs(length, cycles_per_tile):
    x = np.arange(length)
    np.testing.assert_array_equal(add_three(cycles_per_tile)(x), x + 3)


@pytest.mark.parametrize("cycles_per_tile", [1, 100_000])
def test_a_failed_check_raises_and_the_next_call_works(cycles_per_tile):
    function, x = add_three(cycles_per_tile), np.arange(1000)
    with pytest.raises(KernelError, match="a value is negative"):
        function(998 - x)
    np.testing.assert_array_equal(function(x), x + 3)


@pytest.mark.parametrize("setup", ["", WARM_OPENMP], ids=["own threads", "openmp"])
def test_threads_and_fork(setup):
    script = """
        from handmade import add_three
        function = add_three()
        threads = len(os.listdir("/proc/self/task"))
        exercise(function)
        assert len(os.listdir("/proc/self/task")) - threads == (0 if "torch" in sys.modules else 2)
        time.sleep(0.05)  # the workers fall asleep
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(exercise, [function] * 4))
        in_child(lambda: exercise(function))
        exercise(function)
    """
    run_script(setup, script)


def test_first_use_in_a_forked_child_does_not_wait_for_the_parents_openmp():
    script = """
        def first_use():
            from handmade import add_three
            exercise(add_three())
        in_child(first_use)
    """
    run_script(WARM_OPENMP, script)


def test_memory_is_flat_over_calls_and_programs():
    script = """
        from handmade import add_three
        def resident():
            return int(open("/proc/self/statm").read().split()[1]) * os.sysconf("SC_PAGE_SIZE")
        def work(calls, programs):
            function, x = add_three(1), np.arange(8)
            for _ in range(calls):
                function(x)
            for _ in range(programs):
                add_three(1)(x)
        work(1000, 60)
        before = resident()
        work(100_000, 200)
        assert resident() - before < 1 << 20, resident() - before
    """
    run_script(script)
