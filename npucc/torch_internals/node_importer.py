"""What we use of torch-mlir's importer of FX nodes, most of which is private."""

from typing import Any

from torch.fx import Graph, Node
from torch_mlir import ir
from torch_mlir.extras.fx_importer import FxImporter, GraphNodeImporter


class NodeImporter(GraphNodeImporter):
    """Remembers each node's values, and makes the torch dialect's types and constants."""

    _v: dict[tuple[Node, int], ir.Value]

    def __init__(self, importer: FxImporter) -> None:
        self.types = importer._cc
        super().__init__(importer, importer.module.context, self.types, None)

    def note_several_results(self, node: Node) -> None:
        """As opposed to one result that is a list."""
        self._multi_result_nodes.add(node)

    def forget(self, graph: Graph) -> None:
        """So that it can be imported again."""
        self._v = {key: value for key, value in self._v.items() if key[0].graph is not graph}

    def import_getitem(self, node: Node) -> None:
        self._import_getitem(ir.Location.current, node)

    def import_literal(self, value: Any) -> ir.Value:
        return self._import_literal(value)

    def converted(self, number: ir.Value, expected: Any) -> ir.Value:
        """The number in the type that a schema expects."""
        return self._convert_type(number, expected)
