"""What a compile makes grows no faster than the program does."""

import gc

import torch
import torch.nn.functional as F

import npucc
from npucc.dialects.index import Index


def test_a_chain_of_reshapes_that_never_cancel_keeps_its_code_small():
    def shuffled(x, rounds):
        for rows in [6, 10, 15, 14, 35, 21] * rounds:
            x = x.reshape(rows, -1).t().flatten()
        return x + 1

    def code_bytes(rounds):
        x = torch.randn(210)
        program = npucc.compile(lambda x: shuffled(x, rounds), (x,))
        assert torch.equal(program(x), shuffled(x, rounds))
        return sum(len(kernel.files["kernel.o"]) for kernel in program.plan.kernels)

    assert code_bytes(6) < 9 * code_bytes(1)


def test_pixel_shuffles_of_dynamic_sizes_cancel():
    def code_bytes(pairs):
        def model(x):
            for _ in range(pairs):
                x = F.pixel_unshuffle(F.pixel_shuffle(x, 2), 2)
            return x * 2

        x, shapes = torch.randn(2, 12, 6, 8), ([torch.export.Dim.AUTO] * 4,)
        program = npucc.compile(model, (x,), dynamic_shapes=shapes)
        for each in (x, torch.randn(3, 8, 5, 7)):
            assert torch.equal(program(each), each * 2)
        return sum(len(kernel.files["kernel.o"]) for kernel in program.plan.kernels)

    assert code_bytes(4) < 2 * code_bytes(1)


def test_a_compile_leaves_no_indices_behind_but_those_that_name_its_kernels():
    def alive():
        gc.collect()
        return sum(type(each) is Index for each in gc.get_objects())

    npucc.compile(torch.nn.LayerNorm(76), (torch.ones(4, 76),))
    before = alive()
    npucc.compile(torch.nn.LayerNorm(77), (torch.ones(4, 77),))
    assert alive() - before < 40
