"""The nodes that stand for a random op which a checkpoint repeats in the backward pass."""

from typing import Any

from torch.fx import Graph, map_arg

from npucc.torch_internals import relying_on

with relying_on("ops that save and restore a generator"):
    from torch._prims.rng_prims import run_and_save_rng_state, run_with_rng_state

__all__ = ["record_values", "run_and_save_rng_state", "run_with_rng_state"]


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
