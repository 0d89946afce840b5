"""Tracing drops an assertion that has no message, or that is in a body which nothing uses."""

from collections import Counter
from collections.abc import Iterator

import torch
from torch.fx import GraphModule

from npucc.runtime.errors import UnsupportedError
from npucc.torch_internals.decomposition_tables import Decompositions
from npucc.torch_internals.operators import ASSERT_WITH_MESSAGE

DEFAULT_MESSAGE = "an assertion failed"

_WITHOUT_MESSAGE = torch.ops.aten._assert_async.default
torch.fx.node.has_side_effect(_WITHOUT_MESSAGE)  # or it is gone from a body before decomposing

WITH_MESSAGES: Decompositions = {
    _WITHOUT_MESSAGE: lambda holds: ASSERT_WITH_MESSAGE(holds, DEFAULT_MESSAGE)
}


def refuse_lost_assertions(before: GraphModule, after: GraphModule) -> None:
    for message in Counter(_messages(before)) - Counter(_messages(after)):
        raise UnsupportedError(
            f"the assertion {message!r} is in a branch or loop whose results are not used, which "
            "torch drops. Use a result, or assert outside it"
        )


def _messages(module: GraphModule) -> Iterator[str]:
    for node in module.graph.nodes:
        if node.target in (_WITHOUT_MESSAGE, ASSERT_WITH_MESSAGE):
            yield (*node.args, DEFAULT_MESSAGE)[1]
        elif node.op == "get_attr" and node.users:
            body = getattr(module, node.target, None)
            if isinstance(body, GraphModule):
                yield from _messages(body)
