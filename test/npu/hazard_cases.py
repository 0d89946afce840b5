"""What crashes a naive Python device, or breaks CPU code beside it. See test_npu_device.py."""

import copy
import dataclasses
import gc
import io
import multiprocessing
import os
import pickle
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import npucc.npu  # noqa: F401
from npucc.runtime.errors import DeviceError
from npucc.torch_internals import device_guard


def ramp(*shape):
    return torch.arange(float(torch.Size(shape).numel())).view(shape)


def leaf():
    return ramp(4).npu().requires_grad_()


def fail(*_):
    raise ZeroDivisionError("from the hook")


def test_deepcopy_keeps_views_together_and_apart_from_the_original():
    x = ramp(2, 3).npu()
    whole, row = copy.deepcopy([x, x[1]])
    row.copy_(torch.zeros(3))
    assert whole.is_npu and whole.tolist() == [[0, 1, 2], [0, 0, 0]]
    assert_close(x.cpu(), ramp(2, 3))


@pytest.mark.filterwarnings("ignore:TypedStorage")
def test_storages_allocate():
    x = torch.tensor([1, 2, 3], dtype=torch.uint8).npu()
    storage = x.untyped_storage()
    for made in (
        storage.clone(),
        copy.copy(storage),
        x.storage().clone(),
        storage.cpu().to(device="npu"),
    ):
        assert made.device == x.device and made.tolist() == [1, 2, 3]
    assert storage[1:].tolist() == [2, 3]
    assert storage.new().device == torch.UntypedStorage(5, device="npu").device == x.device
    assert storage.resize_(1000).nbytes() == 1000 and x.tolist() == [1, 2, 3]
    assert torch._lazy_clone(x).tolist() == [1, 2, 3]
    assert x.set_().numel() == 0 and x.is_npu


def test_views_follow_a_resize():
    x = ramp(4).npu()
    view = x[:2]
    x.resize_(100_000)[:2].copy_(torch.tensor([7, 8]))
    assert view.tolist() == [7, 8]


def test_a_view_cannot_leave_its_storage():
    x = ramp(4).npu()
    with pytest.raises(RuntimeError, match="out of bounds"):
        x.as_strided((100,), (1,))


def test_memory_lasts_exactly_as_long_as_its_tensors():
    gc.collect()
    before = torch.npu.memory_allocated()
    x = ramp(100_000).npu()
    view = x[-1:]
    del x
    gc.collect()
    assert torch.npu.memory_allocated() == before + 400_000 and view.item() == 99_999
    del view
    assert torch.npu.memory_allocated() == before <= torch.npu.max_memory_allocated() - 400_000


def test_large_results_do_not_share_memory():
    x = ramp(1 << 18).npu()
    results = [x.neg(), x.neg(), x.neg()]
    assert len({each.data_ptr() for each in results}) == 3


@pytest.mark.parametrize("zipped", [True, False])
def test_save_and_load(zipped):
    x, file = ramp(2, 3).npu(), io.BytesIO()
    torch.save([x, x.t(), ramp(2)], file, _use_new_zipfile_serialization=zipped)
    a, b, c = torch.load(io.BytesIO(file.getvalue()))
    assert a.is_npu and a.data_ptr() == b.data_ptr() and c.is_cpu
    assert_close(b.cpu(), ramp(2, 3).t())
    assert torch.load(io.BytesIO(file.getvalue()), map_location="cpu")[0].is_cpu
    assert torch.load(io.BytesIO(file.getvalue()), map_location="npu")[2].is_npu
    assert pickle.loads(pickle.dumps(x)).tolist() == x.tolist()


@pytest.mark.parametrize(
    "attach",
    [
        lambda x, y: y.register_hook(fail),
        lambda x, y: x.register_hook(fail),
        lambda x, y: x.register_post_accumulate_grad_hook(fail),
        lambda x, y: y.grad_fn.register_hook(fail),
        lambda x, y: y.grad_fn.register_prehook(fail),
    ],
)
def test_a_backward_hook_may_raise(attach):
    x = leaf()
    y = x * 2
    attach(x, y)
    with pytest.raises(ZeroDivisionError, match="from the hook"):
        y.sum().backward()
    assert torch.autograd.grad((x := leaf()).sum(), x)[0].tolist() == [1, 1, 1, 1]


def test_a_nested_backward_may_raise():
    def block(x):
        y = x * 2
        if y.requires_grad:
            y.register_hook(fail)
        return y

    with pytest.raises(ZeroDivisionError):
        checkpoint(block, leaf(), use_reentrant=True).sum().backward()


def test_a_signal_handler_may_raise_during_backward():
    y = leaf()
    for _ in range(2000):
        y = y.view(4)
    gradient, previous = ramp(4).npu(), signal.signal(signal.SIGALRM, fail)
    try:
        for _ in range(30):
            with pytest.raises(ZeroDivisionError):
                signal.setitimer(signal.ITIMER_REAL, 0.003)
                for _ in range(20):
                    y.backward(gradient, retain_graph=True)
    finally:
        signal.signal(signal.SIGALRM, previous)


def test_backward_stays_on_the_thread_that_asked():
    def threads():
        x, seen = leaf(), []
        x.register_hook(lambda _: seen.append(threading.get_ident()))
        x.sum().backward()
        return seen == [threading.get_ident()]

    with ThreadPoolExecutor(2) as pool:
        assert threads() and all(pool.map(lambda _: threads(), range(4)))


def test_a_forked_child_can_use_autograd():
    leaf().sum().backward()

    def child():
        torch.ones(2, requires_grad=True).sum().backward()
        leaf().sum().backward()

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join()
    assert process.exitcode == os.EX_OK


@pytest.mark.parametrize("workers", [0, 1])
def test_data_loader_pins_memory(workers):
    loader = DataLoader(ramp(4, 2), batch_size=4, pin_memory=True, num_workers=workers)
    (batch,) = loader
    assert_close(batch.npu(non_blocking=True).to("cpu", non_blocking=True), ramp(4, 2))


def test_autocast_of_each_device_leaves_the_other_alone():
    x = ramp(2, 2)
    with torch.autocast("cpu"):
        assert (x @ x).dtype == torch.bfloat16 and (x.npu() @ x.npu()).dtype == torch.float32
    with torch.autocast("npu"):
        product = x.npu() @ x.npu()
        assert (x @ x).dtype == product.softmax(0).dtype == torch.float32
        assert product.dtype == (product + 1).dtype == torch.float16
        assert product.tolist() == (x @ x).tolist()


@pytest.mark.filterwarnings("ignore::npucc.runtime.errors.FallbackWarning")
def test_random_numbers_leave_the_cpu_sequence_alone():
    def draw():
        return torch.nn.functional.dropout(torch.rand(64, device="npu")).tolist()

    torch.manual_seed(1)
    before, first = torch.get_rng_state(), draw()
    assert torch.equal(before, torch.get_rng_state())
    with torch.random.fork_rng():
        second = draw()
    assert first != second == draw()
    torch.manual_seed(1)
    assert draw() == first


def test_cpu_training_and_compiling_still_work():
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Dropout(0.0))
    optimizer = torch.optim.Adam(model.parameters())
    checkpoint(model, ramp(3, 2), use_reentrant=False).sum().backward()
    optimizer.step()
    assert_close(torch.compile(model, backend="aot_eager")(ramp(3, 2)), model(ramp(3, 2)))
    assert_close(torch.nn.DataParallel(model)(ramp(3, 2)), model(ramp(3, 2)))


def test_calls_that_ask_the_accelerator_still_work():
    torch.accelerator.synchronize()
    torch.accelerator.empty_cache()
    assert torch.accelerator.memory_allocated() == 0 < torch.accelerator.get_memory_info()[0]
    torch.Stream().record_event().synchronize()
    assert torch.accelerator.current_stream().device == torch.device("npu", 0)
    with torch.profiler.profile() as profile:
        ramp(2).neg()
    assert "aten::neg" in {event.name for event in profile.events()}


@pytest.mark.parametrize("backend", [None, "gloo", "hccl"])
def test_a_process_group_serves_both_devices(backend, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    store = dist.FileStore(str(tmp_path / "store"), 1)
    dist.init_process_group(backend, store=store, rank=0, world_size=1)
    try:
        dist.barrier()
        dist.all_gather_object(objects := [None], "text", group=dist.new_group([0]))
        assert objects == ["text"]
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
        model(ramp(1, 2)).backward()
        assert model.module.weight.grad.tolist() == [[0, 1]]
        gathered = [torch.empty(3, device="npu")]
        dist.all_gather(gathered, ramp(3).npu(), async_op=True).wait()
        dist.all_reduce(gathered[0])
        assert gathered[0].tolist() == [0, 1, 2]
    finally:
        dist.destroy_process_group()


def test_pinned_memory_is_ordinary_memory():
    assert torch.ones(2, pin_memory=True).tolist() == ramp(2).fill_(1).pin_memory().tolist()


def test_a_module_moves_its_parameters_in_place():
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))
    weight = model[1].weight = model[0].weight
    values = weight.tolist()
    for device in ("npu", "cpu"):
        assert model.to(device)[0].weight is weight is model[1].weight
        assert weight.device.type == device and weight.tolist() == values


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"mangled_name": "N5torch5OtherE"}, "its N5torch5OtherE is a .*PythonDeviceGuard"),
        ({"results": {"getStream": "Device"}}, "does not declare one `virtual Device getStream`"),
        ({"headers": ("c10/Gone.h",)}, "Gone.h"),
    ],
)
def test_an_unexpected_guard_is_refused_and_left_alone(change, message, monkeypatch):
    monkeypatch.setattr(device_guard, "GUARD", dataclasses.replace(device_guard.GUARD, **change))
    with pytest.raises(DeviceError, match=f"cannot add its device to torch .*{message}"):
        device_guard.make_native()
    assert torch.accelerator.current_stream().device == torch.device("npu", 0)


@pytest.mark.parametrize(
    "unsupported",
    [
        lambda: torch.ones(1, device="npu:1"),
        lambda: torch.npu.set_device(1),
        lambda: ramp(2).npu() + ramp(2),
        lambda: ramp(2).npu().set_(ramp(2).untyped_storage()),
        lambda: ramp(2).npu().to_sparse(),
        lambda: torch.quantize_per_tensor(ramp(2).npu(), 1.0, 0, torch.qint8),
        lambda: torch.Generator("npu:1"),
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_what_is_unsupported_raises(unsupported):
    with pytest.raises(RuntimeError):
        unsupported()
