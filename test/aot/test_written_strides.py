"""An argument that the model writes is written where it lies, if its example lay so."""

import pytest
import torch
from torch.export import Dim

import npucc
from npucc.runtime.arrays import Arrays


class Append(torch.nn.Module):
    def forward(self, k, v, at):
        k.index_copy_(1, at, v[:, :1] * 2)
        v.add_(1)
        return k.contiguous().view(-1).sum() + v.unfold(2, 2, 1).sum()


def memory(length):
    return torch.arange(3 * 2 * length * 5.0).reshape(3, 2, length, 5)


LAYOUTS = {
    "prefix": lambda n: (whole := memory(12), whole.view(2, 3, 12, 5)[:, :, :n].unbind(0)),
    "heads": lambda n: (whole := memory(n), whole.unbind(1)),
    "tokens": lambda n: (whole := memory(n), whole.view(3, n, 2, 5).unbind(2)),
    "elements": lambda n: (whole := memory(n), whole.view(5, n, 3, 2).permute(3, 2, 1, 0).unbind()),
}
AT = torch.tensor([2])


def assert_in_place(program, layout, length, monkeypatch, convert=lambda x: x):
    (ours, views), (theirs, their_views) = LAYOUTS[layout](length), LAYOUTS[layout](length)
    with monkeypatch.context() as patch:
        patch.setattr(Arrays, "copied", lambda *_: pytest.fail("an argument was copied"))
        result = program(*map(convert, (*views, AT)))
    assert result.item() == Append()(*their_views, AT).item()
    assert ours.equal(theirs)


@pytest.mark.parametrize(
    ("layout", "target"), [("prefix", "cpu"), ("tokens", "cpu"), ("elements", "ascend910b")]
)
def test_gaps_are_kept_at_every_size(layout, target, monkeypatch):
    length = {1: Dim("length", min=3, max=12 if layout == "prefix" else 100)}
    example, shapes = (*LAYOUTS[layout](7)[1], AT), (length, length, None)
    program = npucc.compile(Append(), example, target=target, dynamic_shapes=shapes)
    for length in (7, 3, 12):
        assert_in_place(program, layout, length, monkeypatch)
    assert npucc.check(program, Append(), example).passed


def test_arrays_keywords_and_exported_programs_keep_them_too(monkeypatch):
    k, v = LAYOUTS["heads"](7)[1]
    program = npucc.compile(Append(), (k.numpy(),), {"at": AT.numpy(), "v": v.numpy()})
    assert_in_place(
        lambda k, v, at: program(k, v=v, at=at), "heads", 7, monkeypatch, torch.Tensor.numpy
    )
    program = npucc.compile(torch.export.export(Append(), (k, memory(7)[:, 1], AT)))
    assert_in_place(program, "heads", 7, monkeypatch)
    ours, theirs = ([k.clone(), v.clone(), AT] for _ in range(2))
    torch.testing.assert_close((program(*ours), ours), (Append()(*theirs), theirs))
