"""Code for CUDA after `transfer_to_npu`, which cannot be undone. See test_npu_device.py."""

import importlib
import io

import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

pytestmark = pytest.mark.filterwarnings("ignore::npucc.runtime.errors.FallbackWarning")


@pytest.fixture(autouse=True)
def transferred():
    importlib.import_module("torch_npu.contrib.transfer_to_npu")


def loaded(place):
    torch.save(torch.ones(2), file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), place)


def by_default():
    with torch.device("cuda"):
        return torch.ones(2)


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.ones(2).cuda(0, non_blocking=True),
        lambda: torch.ones(2).cuda("cuda:0"),
        lambda: torch.ones(2).to(0),
        lambda: torch.ones(2).to(device=torch.device("cuda", 0)),
        lambda: torch.ones(2).new_ones(2, device="cuda"),
        lambda: torch.as_tensor([1.0], device="cuda"),
        lambda: torch.rand(2, device="cuda", generator=torch.Generator("cuda")),
        lambda: torch.nn.Linear(2, 2).cuda().weight,
        lambda: torch.nn.Linear(2, 2).to("cuda", torch.half).weight,
        lambda: torch.nn.LayerNorm(2, device="cuda").weight,
        lambda: torch.nn.LazyLinear(2).cuda().weight,
        lambda: loaded("cuda:0"),
        lambda: loaded({"cpu": "cuda"}),
        by_default,
    ],
)
def test_what_is_asked_of_cuda_is_on_the_device(make):
    tensor = make()
    assert tensor.device.type == "npu" and tensor.is_cuda and not torch.ones(1).is_cuda


def test_a_training_step():
    torch.cuda.set_device("cuda:0")
    torch.cuda.manual_seed_all(3)
    assert torch.cuda.is_available() and torch.npu.initial_seed() == 3
    weight = torch.ones(2, 2, device="cuda", requires_grad=True)
    optimizer, scaler = torch.optim.SGD([weight], lr=1), torch.amp.GradScaler(init_scale=4)
    with torch.cuda.stream(torch.cuda.Stream("cuda")), torch.autocast("cuda"):
        y = checkpoint(lambda w: w @ torch.eye(2, device="cuda"), weight, use_reentrant=False)
    scaler.scale(y.sum()).backward()
    scaler.step(optimizer)
    assert y.dtype == torch.half and scaler.get_scale() == 4 and not weight.cpu().any()


def test_torch_compile():
    def function(x):
        with torch.cuda.amp.autocast():
            return x.to("cuda") @ torch.ones(2, 2, device="cuda")

    result = torch.compile(function, fullgraph=True)(torch.ones(2, 2))
    assert result.is_npu
    assert_close(result.cpu(), torch.full((2, 2), 2).half())
