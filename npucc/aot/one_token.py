"""A method that takes any number of new tokens gets a second plan, for just one."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch.fx import Graph, Node

from npucc.capture import Captured, nodes
from npucc.capture.importer import Result, import_graph
from npucc.compiler.pinning import pin_at_one
from npucc.dialects.targets import Target
from npucc.runtime.errors import InputError
from npucc.runtime.plan import Plan
from npucc.runtime.signature import Signature
from npucc.torch_internals.operators import OpOverload
from npucc.torch_internals.size_expressions import expression_of

_ATTENTION = "aten._scaled_dot_product_flash_attention_for_cpu"


@dataclass(frozen=True)
class OneToken:
    """A graph, captured with the free size of this number as 1."""

    number: int
    captured: Captured

    @staticmethod
    def of(
        graph: Graph, results: Sequence[Result], general: Captured, target: Target
    ) -> "OneToken | None":
        """None unless a size counts attention's queries but not its keys, as with a cache."""
        votes = Counter(
            expression_of(queries)
            for queries, keys in filter(None, map(_attention_sizes, graph.nodes))
            if isinstance(queries, torch.SymInt) and str(queries) != str(keys)
        )
        symbols = [each for each, _ in votes.most_common() if each in general.free_symbols]
        if not symbols:
            return None
        number = general.free_symbols.index(symbols[0])
        captured = import_graph(graph, target, results)
        pin_at_one(captured, number)
        return OneToken(number, captured)

    def is_allowed(self, signature: Signature, general: Plan) -> bool:
        """Whether the method takes one token, with its other sizes as in the example."""
        sizes = list(signature.example_sizes)
        sizes[self.number] = 1
        try:
            signature.checked_sizes(general, tuple(sizes))
        except InputError:
            return False
        return True

    def narrowed(self, plan: Plan) -> Plan:
        """The plan, taking only such calls."""
        sizes = list(plan.sizes)
        sizes[self.number] = replace(sizes[self.number], lower=1, upper=1)
        return replace(plan, sizes=tuple(sizes))


def _attention_sizes(node: Node) -> tuple[object, object] | None:
    """How many queries and keys a node has, if it is attention or the softmax of its scores."""
    name = nodes.lowering_name(node.target) if isinstance(node.target, OpOverload) else None
    if name == _ATTENTION:
        queries, keys = nodes.values(node.args[:2])
        return queries.shape[-2], keys.shape[-2]
    if name in ("aten._softmax", "aten._safe_softmax") and (scores := nodes.value(node)).ndim > 2:
        return scores.shape[-2], scores.shape[-1]
    return None
