"""Random ops in autograd's partitioner, and the nodes for those that a checkpoint repeats."""

from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

from torch.fx import Graph, map_arg

from npucc.torch_internals import relying_on
from npucc.torch_internals.operators import is_random

with relying_on("ops that save and restore a generator"):
    from torch._functorch import compile_utils
    from torch._prims.rng_prims import run_and_save_rng_state, run_with_rng_state

__all__ = ["draws_kept_apart", "record_values", "run_and_save_rng_state", "run_with_rng_state"]


def draws_kept_apart(graph: Graph) -> AbstractContextManager[Any]:
    """The partitioner merges equal calls, but for a list of random ops that lacks `randn_like`."""
    calls: list[Any] = [node.target for node in graph.nodes if is_random(node.target)]
    return mock.patch.object(
        compile_utils, "rand_ops", [*compile_utils.rand_ops, *(op.overloadpacket for op in calls)]
    )


def record_values(graph: Graph) -> None:
    """Give them the fake results that every other node has, and that the partitioner leaves out."""
    node: Any
    for node in graph.nodes:
        if node.target is run_and_save_rng_state:
            parts = {user.args[1]: user.meta["val"] for user in node.users}
            node.meta["val"] = parts.get(0), parts.get(1)
        elif node.target is run_with_rng_state:
            arguments: Any = map_arg((node.args, node.kwargs), lambda source: source.meta["val"])
            (state, op, *args), kwargs = arguments
            with state.fake_mode:
                node.meta["val"] = op(*args, **kwargs)
