"""Joins the fused pieces of a graph into one list of launches, with control flow around them."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace

from npucc.dialects.control import ControlOp, Scope
from npucc.dialects.graph import FusedGraph, Graph, Launch
from npucc.dialects.targets import Target
from npucc.dialects.tensor import Tensor
from npucc.passes.backend import backend_of
from npucc.passes.control.cut_pieces import Piece
from npucc.passes.schedule.bundles import Bundle, BundleLimits, bundled
from npucc.runtime.control import Control


@dataclass(frozen=True)
class Linked:
    """Here a tensor is a place in memory, which both sides of a branch write, or each trip.

    The predicate of a control is a position in `predicates`.
    """

    inputs: tuple[Tensor, ...]
    bundles: tuple[Bundle, ...]
    outputs: tuple[Tensor, ...]
    controls: tuple[Control, ...] = ()
    predicates: tuple[Tensor, ...] = ()


FusedPiece = tuple[FusedGraph, Sequence[Tensor]]
"""With what each of its inputs is outside it."""


def link(
    inputs: Sequence[Tensor], whole: Scope[Piece], fused: Mapping[Piece, FusedPiece], target: Target
) -> Linked:
    linking = _Linking(fused, backend_of(target).bundle_limits)
    controls = linking.add(whole)
    bundles, predicates = tuple(linking.bundles), tuple(linking.predicates)
    return Linked(tuple(inputs), bundles, whole.results, controls, predicates)


class _Linking:
    def __init__(self, fused: Mapping[Piece, FusedPiece], bundle_limits: BundleLimits) -> None:
        self.bundles: list[Bundle] = []
        self.predicates: list[Tensor] = []
        self._fused, self._bundle_limits = fused, bundle_limits
        self._places: dict[Tensor, Tensor] = {}
        self._kernels: dict[Hashable, Graph] = {}

    def add(self, scope: Scope[Piece]) -> tuple[Control, ...]:
        ops = [step for step in scope.steps if isinstance(step, ControlOp)]
        for op in ops:
            if op.carried is None:
                self._places.update(zip(op.first.results, op.results))
                self._places.update(zip(op.second.results, op.results))
            else:  # the body's results are tied to these
                self._places.update(zip(op.operands, op.results))
                self._places.update(zip(op.carried, op.results))
        controls = []
        for step in scope.steps:
            if isinstance(step, ControlOp):
                controls.append(self._control(step))
            else:
                self._piece(step)
        return tuple(controls)

    def _control(self, op: ControlOp[Piece]) -> Control:
        start, in_first = len(self.bundles), self.add(op.first)
        middle, in_second = len(self.bundles), self.add(op.second)
        self.predicates.append(op.predicate)
        bounds = len(self.predicates) - 1, start, middle, len(self.bundles)
        return Control("if" if op.carried is None else "while", *bounds, in_first, in_second)

    def _piece(self, piece: Piece) -> None:
        graph, operands = self._fused[piece]
        pairs = zip((*graph.inputs, *graph.outputs), (*operands, *piece.results), strict=True)
        places = {inside: self._places.get(outside, outside) for inside, outside in pairs}
        # A pass may return a copy of a result, as into an input, and keep the result for itself.
        places |= {tensor: replace(tensor) for tensor in piece.results if tensor not in places}

        def placed(launch: Launch) -> Launch:
            operands, results = (
                tuple(places.get(tensor, tensor) for tensor in tensors)
                for tensors in (launch.operands, launch.results)
            )
            kernel = self._shared(launch.kernel)
            return replace(launch, kernel=kernel, operands=operands, results=results)

        for members in bundled(graph, self._bundle_limits):
            self.bundles.append(Bundle(tuple(map(placed, members))))

    def _shared(self, kernel: Graph) -> Graph:
        if kernel.fingerprint not in self._kernels:
            name = f"{kernel.name.rpartition('_')[0]}_{len(self._kernels)}"
            renamed = kernel if name == kernel.name else replace(kernel, name=name)
            self._kernels[kernel.fingerprint] = renamed
        return self._kernels[kernel.fingerprint]
