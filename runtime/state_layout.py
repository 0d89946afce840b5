"""A program's buffers lie in one block of memory, so a call costs the same however many it has."""

import itertools
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from npucc.runtime.arrays import Form, viewed
from npucc.runtime.artifact import Artifact, CompiledMethod
from npucc.runtime.expressions import Evaluator, Expression
from npucc.runtime.plan import GlobalBuffer, InputPart, Plan
from npucc.runtime.signature import Signature


class StateView(NamedTuple):
    """A buffer, as one method sees it. It has no name, so that equal views are one buffer."""

    form: Form
    offset: int

    def of(self, block: np.ndarray) -> np.ndarray:
        return viewed(block[self.offset :], self.form)


class PackedPlan(NamedTuple):
    """A plan and its signature, with the block as the last input, and each buffer a part of it."""

    plan: Plan
    signature: Signature
    copied_back: tuple[tuple[StateView, int], ...] = ()
    """Pairs of a buffer that the plan does not write in place, and the output that it becomes."""


class StateLayout:
    """`spans` has the place in the block of each storage, and `views` of each method's buffers."""

    def __init__(self, artifact: Artifact) -> None:
        lengths = [each.nbytes for each in artifact.state]
        rooms = map(artifact.methods[0].plan.room_for, lengths)
        *starts, self.nbytes = itertools.accumulate(rooms, initial=0)
        self.spans = [slice(start, start + nbytes) for start, nbytes in zip(starts, lengths)]
        self.views = {each.name: self._views(each) for each in artifact.methods}

    def named_views(self) -> dict[str, StateView]:
        """A name that means different buffers in two methods gets each method's name in front."""
        meanings: dict[str, set[StateView]] = {}
        for views in self.views.values():
            for name, view in views.items():
                meanings.setdefault(name, set()).add(view)
        return {
            name if len(meanings[name]) == 1 else f"{method}:{name}": view
            for method, views in self.views.items()
            for name, view in views.items()
        }

    def packed(self, method: CompiledMethod, plan: Plan) -> PackedPlan:
        signature, views = method.signature, list(self.views[method.name].values())
        if not views:
            return PackedPlan(plan, signature)
        count, block = len(plan.inputs) - len(views), len(plan.buffers)
        offsets = {buffer: view.offset for buffer, view in zip(plan.inputs[count:], views)}
        parts = [InputPart(buffer, block, offset) for buffer, offset in offsets.items()]
        parts += [_in_block(part, block, offsets) for part in plan.parts]
        kept = [position for position, buffer in enumerate(plan.outputs) if buffer not in offsets]
        moved = {old: new for new, old in enumerate(kept)}
        outputs = [plan.outputs[position] for position in kept]
        written = [(old, moved[new]) for old, new in signature.mutations if new in moved]
        mutations = [(old, new) for old, new in written if old < count]
        if len(outputs) < len(plan.outputs):
            mutations.append((count, len(outputs)))
            outputs.append(block)
        whole = GlobalBuffer("the buffers", "uint8", (self.nbytes,), (1,), self.nbytes)
        return PackedPlan(
            replace(
                plan,
                buffers=(*plan.buffers, whole),
                inputs=(*plan.inputs[:count], block),
                outputs=tuple(outputs),
                parts=tuple(parts),
            ),
            replace(
                signature,
                result=signature.result.with_outputs_at(moved),
                state=(whole.name,),
                mutations=tuple(mutations),
            ),
            tuple((views[old - count], new) for old, new in written if old >= count),
        )

    def _views(self, method: CompiledMethod) -> dict[str, StateView]:
        plan, names, values = method.plan, method.signature.state, Evaluator(())
        buffers = plan.inputs[len(plan.inputs) - len(names) :]
        return {
            name: StateView(
                Form.at(replace(plan.buffers[buffer], name=""), values),
                self.spans[place.storage].start + place.offset,
            )
            for name, buffer, place in zip(names, buffers, method.state, strict=True)
        }


def _in_block(part: InputPart, block: int, offsets: Mapping[int, int]) -> InputPart:
    if part.whole not in offsets:
        return part
    return replace(part, whole=block, offset=_sum(offsets[part.whole], part.offset))


def _sum(number: int, other: Expression) -> Expression:
    return number + other if isinstance(other, int) else f"{number} + ({other})"
