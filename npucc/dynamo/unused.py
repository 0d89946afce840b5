"""Keep the ops whose results nothing uses, but whose absence would show.

Eager raises for a bad index or probability or an integer division by zero wherever it stands, and
every random op moves the generator on. Tracing drops what nothing uses, so these become results.
"""

import re

import torch
from torch.fx import Graph, Node

from npucc.capture.assertions import DEFAULT_MESSAGE
from npucc.dynamo import examples
from npucc.torch_internals.operators import ASSERT, ASSERT_WITH_MESSAGE
from npucc.torch_internals.tensor_kinds import is_transformed, storage_of, was_written

# Dynamo's graph has each op as the user spelled it: a function, a method or an operator.
_INDEXES = re.compile(
    r"[gs]etitem|index(_\w+)?|gather|scatter(_\w+)?|take(_along_dim)?|put|embedding(_bag)?"
    r"|one_hot|nll_loss\w*|cross_entropy\w*|max_unpool\dd|bincount|repeat_interleave"
)
_DIVIDES = re.compile(r"[ir]?(floordiv|mod)|floor_divide|div(ide)?|remainder|fmod")
_DRAWS = re.compile(
    r"rand(n|int|perm|om)?(_like)?|\w*dropout\w*|bernoulli|multinomial|normal|uniform|poisson"
    r"|exponential|geometric|cauchy|log_normal|rrelu|gumbel_softmax"
)
_TAKES_ONLY_A_SHAPE = re.compile(r"\w+_like|new_(empty|zeros|ones|full)|size|numel")


def keep_unused_effects(graph: Graph) -> int:
    """Add them to the results of Dynamo's graph, and say how many there are."""
    output = graph.output_node()
    used, kept = {output}, []
    seen_memory = set(map(storage_of, examples.tensors(graph.find_nodes(op="placeholder"))))
    for node in reversed(graph.nodes):
        if node.target is ASSERT:  # tracing keeps only those that have a message
            node.target, node.args = ASSERT_WITH_MESSAGE, (*node.args, DEFAULT_MESSAGE)[:2]
        name = getattr(node.target, "__name__", str(node.target)).partition(".")[0].strip("_")
        holder = node.args[0] if name == "setitem" else node
        tensors = examples.tensors(holder)
        is_seen_write = any(was_written(x) and storage_of(x) in seen_memory for x in tensors)
        if node not in used and not is_seen_write:
            if len(tensors) == 1 and node.op != "placeholder" and _shows(node, name, tensors[0]):
                with graph.inserting_before(output):
                    kept.append(graph.call_method("detach", (holder,)))
            elif not node.is_impure():
                continue
        used.update(node.all_input_nodes[bool(_TAKES_ONLY_A_SHAPE.fullmatch(name)) :])
        seen_memory.update(map(storage_of, examples.tensors(node.all_input_nodes)))
    if kept:
        output.args = ((*output.args[0], *kept),)  # type: ignore[misc]
    return len(kept)


def _shows(node: Node, name: str, result: torch.Tensor) -> bool:
    if is_transformed(result):  # it cannot leave its vmap or grad
        return False
    if _INDEXES.fullmatch(name):
        indices = node.args[1] if name.endswith("etitem") else (node.args, node.kwargs)
        return not all(x.is_floating_point() for x in examples.tensors(indices))
    if _DIVIDES.fullmatch(name):
        return not result.is_floating_point()
    return name == "binary_cross_entropy" or bool(_DRAWS.fullmatch(name))
