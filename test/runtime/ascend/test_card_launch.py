"""The calls that launch kernels on a card, against a fake of Huawei's runtime."""

import ctypes
import gc
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch
import vendor
from fake_acl import SYNC_ADDRESS, FakeAcl

import npucc
from npucc.dialects.ascend.chip import CHIPS
from npucc.runtime.ascend.device import Device
from npucc.runtime.ascend.device_api import Card
from npucc.runtime.errors import DeviceError, KernelError
from npucc.runtime.plan import (
    CompiledKernel,
    DynamicSize,
    GlobalBuffer,
    InputPart,
    Plan,
    PlannedLaunch,
    Slot,
)
from npucc.runtime.simulator.executor import SimulatedKernel

WEIGHT = np.array([10], np.float32)


def kernel(name, core_type, cores, messages):
    facts = {"entry": "npucc_kernel", "chip": "Ascend910B2", "size_arguments": [1]}
    facts |= {"core_type": core_type, "cores": cores, "messages": messages}
    return CompiledKernel(name, {"device.o": name.encode()}, facts)


def vector(name):
    return GlobalBuffer(name, "float32", ("s1",), (1,), "4*s1")


# y = sqrt(x * weight), where s1 is the length and s0 is there to be left out.
PLAN = Plan(
    target="ascend910b",
    sizes=(DynamicSize("unused"), DynamicSize("length")),
    buffers=(
        vector("x"),
        GlobalBuffer("weight", "float32", (), (), 4),
        vector("scaled"),
        vector("y"),
    ),
    inputs=(0,),
    outputs=(3,),
    constants=(1,),
    arena=(Slot(2, ()),),
    kernels=(kernel("scale", "cube", 24, []), kernel("root", "vector", 48, ["other", "negative"])),
    launches=(PlannedLaunch(0, (0, 1), (2,)), PlannedLaunch(1, (2,), (3,))),
    spare_bytes=32,
)


def chip(fake, code, cores, words):
    *pointers, length = words
    assert all(pointer % 32 == 0 for pointer in pointers)

    def floats(address, count=length):
        return fake.memory(address, 4 * count).view(np.float32)

    if code == b"negate":
        np.negative(floats(*pointers, 2), out=floats(*pointers, 2))
    elif code == b"scale":
        x, weight, y = pointers
        assert cores == 24
        floats(y)[:] = floats(x) * floats(weight, 1)
    else:
        x, y, status = pointers
        assert (code, cores) == (b"root", 48)
        floats(y)[:] = np.sqrt(abs(floats(x)))
        if (floats(x) < 0).any():
            floats(status, 8 * cores).view(np.int32)[8 * (cores - 1)] = 2


@pytest.fixture
def fake(monkeypatch):
    fake = FakeAcl(chip)
    real = ctypes.CDLL
    monkeypatch.setattr(
        ctypes, "CDLL", lambda name, *more: fake if name == "libascendcl.so" else real(name, *more)
    )
    yield fake
    gc.collect()
    assert fake.complaints == []
    assert not (fake.blocks or fake.binaries or fake.streams or fake.selections)


def load(plan=PLAN):
    return Device(plan, {1: WEIGHT.view(np.uint8)})


def call(device, values):
    x = np.array(values, np.float32)
    y = np.empty_like(x)
    device.run(PLAN.layout([7, x.size]), [x.view(np.uint8), y.view(np.uint8)])
    return y.tolist()


def test_call_sequence(fake):
    device = load()
    assert fake.calls == [
        *("aclInit", "aclrtGetDeviceCount", "aclrtSetDevice", "aclrtCreateStream"),
        *("aclrtBinaryLoadFromData", "aclrtBinaryGetFunction") * 2,
        *("aclrtMalloc", "aclrtMemcpy", "aclrtMalloc"),
    ]
    assert fake.magics == [b"AICC", b"AARF"]
    assert call(device, [10, 40]) == [10, 20]
    start = len(fake.calls)
    assert call(device, [90]) == [30]
    assert fake.calls[start:] == [
        *("aclrtSetDevice", "aclrtMemcpy", "aclrtLaunchKernelWithHostArgs"),
        *("aclrtMemcpy", "aclrtLaunchKernelWithHostArgs", "aclrtSynchronizeStream", "aclrtMemcpy"),
        *("aclrtSynchronizeStream", "aclrtMemcpy", "aclrtResetDevice"),
    ]
    assert fake.selections == 1


def test_plans_that_share_a_weight_upload_it_once(fake):
    constants = {1: WEIGHT.view(np.uint8)}
    first, second = Device(PLAN, constants), Device(PLAN, constants)
    assert fake.calls.count("aclrtMemcpy") == 1
    del first
    gc.collect()
    assert call(second, [10, 40]) == [10, 20]


def test_a_mix_kernel_gets_workspaces_a_status_for_each_half_and_the_sync_address(fake):
    def mixed(fake, code, blocks, words):
        x, y, first, second, status, length, sync_address = words
        assert (blocks, length, sync_address) == (24, 2, SYNC_ADDRESS)
        assert second >= first + 100 + 32 and second % 32 == 0
        fake.memory(first, 100)[:], fake.memory(second, 4096)[:] = 1, 2
        fake.memory(status, 48 * 32).view(np.int32)[47 * 8] = 1

    mix = kernel("mixed", "mix", 24, ["the last half failed"])
    mix = replace(mix, properties=mix.properties | {"workspaces": [100, 4096]})
    fake.run_kernel = mixed
    device = load(replace(PLAN, kernels=(mix,), launches=(PlannedLaunch(0, (0,), (3,)),)))
    assert fake.magics == [b"CUBE"]
    with pytest.raises(KernelError, match="the last half failed"):
        call(device, [1, 2])


def test_sizes_may_change_between_calls(fake):
    device = load()
    for length in (0, 1, 1000, 3):
        assert call(device, [40] * length) == [20] * length


def test_one_launch_by_itself(fake):
    x, y = np.array([4, 9], np.float32), np.zeros(2, np.float32)
    load().launch(1, [x.view(np.uint8), y.view(np.uint8)], [7, 2])
    assert y.tolist() == [2, 3]


def test_a_failed_check_raises_and_is_forgotten(fake):
    device = load()
    with pytest.raises(KernelError, match="negative"):
        call(device, [1, -1])
    assert call(device, [10]) == [10]


def test_threads_and_programs_share_the_card(fake):
    first, _second = load(), load()
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda n: call(first, [10 * n * n] * n), range(40)))
    assert results == [[10 * n] * n for n in range(40)]


def test_every_return_code_is_checked(fake):
    call(device := load(), [10])
    sequence = list(fake.calls)
    del device
    for position, name in enumerate(sequence):
        fake.calls, fake.fail_at, fake.queue = [], position, []
        with pytest.raises(DeviceError, match=f"{name} failed with error 100000"):
            call(load(), [10])
        gc.collect(1)
        fake.selections -= name == "aclrtResetDevice"


def test_no_card(fake):
    fake.cards = 0
    with pytest.raises(DeviceError, match="finds no card"):
        load()


@pytest.mark.parametrize("name", CHIPS)
def test_every_chip_of_the_family_runs_all_the_blocks(fake, name):
    fake.chip = ctypes.create_string_buffer(name.encode())
    assert call(load(), [10, 40]) == [10, 20]


@pytest.mark.parametrize("name", ["Ascend910B", "Ascend310P3", "Ascend950PR_9599"])
def test_a_chip_with_other_cores_is_refused(fake, name):
    fake.chip = ctypes.create_string_buffer(name.encode())
    with pytest.raises(DeviceError, match=f"not on this {name}$"):
        load()


def simulating(*plans):
    """A chip that runs these plans in turn, and spoils the padding after each buffer."""
    launches = ((plan, launch) for plan in plans for launch in plan.launches)

    def simulate(fake, code, cores, words):
        plan, launch = next(launches)
        kernel, lengths = plan.kernels[launch.kernel], plan.layout().nbytes
        assert code == kernel.files["device.o"] and cores == kernel.properties["cores"]
        if kernel.properties["core_type"] == "mix":
            *words, sync_address = words
            assert sync_address == SYNC_ADDRESS
        own = [lengths[buffer] for buffer in launch.buffers]
        spans = list(zip(words, [*own, *kernel.properties["workspaces"]], strict=True))
        for at, nbytes in spans:
            assert at % 64 == 0
            fake.memory(at, -(-nbytes // 32) * 32 + 32)[nbytes:] = 0xFF
        SimulatedKernel(kernel).run([fake.memory(*span) for span in spans[: len(own)]], [])

    return simulate


@pytest.mark.parametrize("rows", [15, 16])
def test_a_model_is_right_when_kernels_spoil_their_padding(fake, monkeypatch, tmp_path, rows):
    monkeypatch.setenv("BISHENG_INSTALL_PATH", str(vendor.fake_hivmc().parent))
    torch.manual_seed(0)
    layers = torch.nn.Linear(32, 16), torch.nn.Softmax(1), torch.nn.Linear(16, 7)
    model, x = torch.nn.Sequential(*layers), torch.randn(rows, 32)
    (program := npucc.compile(model, (x,), target="ascend910b")).save(tmp_path / "model.npu")
    fake.run_kernel = simulating(program.plan)
    result = npucc.load(tmp_path / "model.npu", device="npu")(x.numpy())
    np.testing.assert_allclose(result, model(x).detach(), atol=1e-6)


def test_methods_share_their_buffers_on_a_card(fake, monkeypatch):
    monkeypatch.setenv("BISHENG_INSTALL_PATH", str(vendor.fake_hivmc().parent))
    torch.manual_seed(0)
    norm, x = torch.nn.BatchNorm1d(5), torch.randn(9, 5)
    methods = {
        name: torch.export.export(norm.train(name == "learn"), (x,)) for name in ("learn", "use")
    }
    program = npucc.Program(npucc.compile(methods, target="ascend910b").artifact, "npu")
    fake.run_kernel = simulating(program["learn"].plan, program["use"].plan)
    for name in program:
        expected = norm.train(name == "learn")(x).detach()
        np.testing.assert_allclose(program[name](x.numpy()), expected, atol=1e-5)


def test_buffers_stay_on_the_card_until_the_host_needs_them(fake, monkeypatch):
    class Sum(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("sums", torch.ones(64, 16))

        def forward(self, x):
            return self.sums.add_(x).sum()

    def moves(action):
        start = len(lengths)
        return action(), sum(nbytes >= 4096 for nbytes in lengths[start:])

    def spying(move):
        return lambda card, address, data: lengths.append(data.nbytes) or move(card, address, data)

    monkeypatch.setenv("BISHENG_INSTALL_PATH", str(vendor.fake_hivmc().parent))
    for name in ("upload", "download"):
        monkeypatch.setattr(Card, name, spying(getattr(Card, name)))
    x, lengths = np.ones(16, np.float32), []
    program = npucc.Program(npucc.compile(Sum(), (x,), target="ascend910b").artifact, "npu")
    fake.run_kernel = simulating(*[program.plan] * 8)
    assert [moves(lambda: program(x) / 1024) for _ in range(2)] == [(2, 1), (3, 0)]
    other, count = moves(program.copy)
    assert count == 1 and moves(lambda: program(x=x) / 1024) == (4, 0)
    assert moves(program.reset) == (None, 0)
    assert moves(lambda: (other(x) / 1024, program(x) / 1024)) == ((4, 2), 2)
    live = program.buffers["sums"]
    for _ in range(2):
        live *= 2
        expected = live.sum() + 1024
        assert moves(lambda: program(x)) == (expected, 2) and live.sum() == expected


def test_no_binaries(fake):
    plan = replace(PLAN, kernels=tuple(replace(each, files={}) for each in PLAN.kernels))
    with pytest.raises(DeviceError, match="no device binaries.*hivmc"):
        load(plan)


def test_no_toolkit(monkeypatch, tmp_path):
    real = ctypes.CDLL
    monkeypatch.setattr(ctypes, "CDLL", lambda name: real(tmp_path / name))
    with pytest.raises(DeviceError, match="needs libascendcl.so from Huawei's CANN toolkit"):
        load()


def test_a_write_to_a_part_of_an_input_comes_back(fake):
    plan = replace(
        PLAN,
        buffers=(vector("x"), vector("new"), GlobalBuffer("part", "float32", (2,), (1,), 8)),
        outputs=(0,),
        constants=(),
        arena=(),
        parts=(InputPart(1, 0, 0), InputPart(2, 0, 32)),
        kernels=(kernel("negate", "vector", 1, []),),
        launches=(PlannedLaunch(0, (2,), (1,), ties=((1, 2),)),),
    )
    device, x = Device(plan, {}), np.ones(11, np.float32)
    device.run(plan.layout((0, 11)), [x.view(np.uint8)] * 2)
    device.launch(0, [x[:2].view(np.uint8)], (0, 11))
    assert np.flatnonzero(x == -1).tolist() == [0, 1, 8, 9]


def test_interleaved_inputs_come_back_without_their_gaps(fake):
    def negate_both(fake, code, cores, words):
        for address in words[:2]:
            fake.memory(address, 20).view(np.float32)[::2] *= -1

    fake.run_kernel = negate_both
    plan = replace(
        PLAN,
        buffers=tuple(GlobalBuffer(name, "float32", (3,), (2,), 20) for name in "kv"),
        inputs=(0, 1),
        outputs=(0, 1),
        constants=(),
        arena=(),
        kernels=(kernel("negate", "vector", 1, []),),
        launches=(PlannedLaunch(0, (0, 1), ()),),
    )
    both = np.ones(6, np.float32)
    Device(plan, {}).run(
        plan.layout((0, 0)), [both[:5].view(np.uint8), both[1:].view(np.uint8)] * 2
    )
    assert (both == -1).all()
