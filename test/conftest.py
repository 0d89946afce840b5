"""The IR is verified after every pass, and every simulated kernel must also build for a card."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import vendor

from npucc.compiler import cache
from npucc.runtime.simulator.executor import Simulator

os.environ.setdefault("NPUCC_VERIFY", "1")
os.environ["NPUCC_CACHE"] = ""  # the tests of the cache have folders of their own


@pytest.fixture(autouse=True)
def fresh_start():
    torch.compiler.reset()
    torch.manual_seed(0)


@pytest.fixture(scope="session", autouse=True)
def simulated_kernels():
    kernels, start = [], Simulator.__init__

    def recording(self, plan, *others):
        start(self, plan, *others)
        kernels.extend(plan.kernels)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Simulator, "__init__", recording)
        yield kernels


@pytest.fixture(autouse=True)
def kernels_build_for_a_card(simulated_kernels):
    yield
    kernels, simulated_kernels[:] = list(simulated_kernels), []
    if kernels:
        vendor.fake_hivmc()
        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            list(pool.map(vendor.built, kernels))


@pytest.fixture(autouse=True, scope="session")
def ctrl_c_interrupts():
    """A shell starts a background job with it ignored, and endless loops would then never end."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture
def reads(tmp_path, monkeypatch):
    """Turns the cache on. Gives each kind of entry that was asked for since the last time."""
    monkeypatch.setenv("NPUCC_CACHE", str(tmp_path / "cache"))
    seen, read = [], cache.Entry.read

    def recording(entry):
        value = read(entry)
        seen.append(f"{entry.kind} {'miss' if value is None else 'hit'}")
        return value

    def taken():
        found, seen[:] = set(seen), []
        return found

    monkeypatch.setattr(cache.Entry, "read", recording)
    return taken
