"""Runs a tile kernel's maps, reductions and products in NumPy, one op on one tile at a time."""

import numpy as np

from npucc.dialects.stage import Kind
from npucc.dialects.tensor import Space
from npucc.dialects.tile import Loop
from npucc.runtime.errors import DeviceError

from .backend import UNIT

FUNCTIONS = {
    **{name: getattr(np, name) for name in "add abs sqrt exp floor ceil trunc".split()},  # noqa: SIM905
    **{"sub": np.subtract, "mul": np.multiply, "div": np.divide, "neg": np.negative},
    **{"max": np.maximum, "min": np.minimum, "round": np.rint, "select": np.where},
    **{"eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal},
    **{"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor},
    **{"shl": np.left_shift, "shr": np.right_shift},
}
COMBINERS = {"sum": np.add, "prod": np.multiply, "max": np.maximum, "min": np.minimum}


class Interpreter:
    def __init__(self, kernel, buffers, sizes, capacity):
        self.kernel, self.sizes, self.capacity = kernel, sizes, capacity
        self.memory = {t: data.view(t.dtype.value) for t, data in zip(kernel.arguments, buffers)}
        self.bytes_read = self.bytes_written = self.matrix_instructions = 0

    def run(self):
        for point in np.ndindex(*self.numbers(self.kernel.grid)):
            for buffer in self.kernel.scratch:  # all ones is NaN, which shows a read of no value
                nbytes = buffer.span.evaluate(self.sizes) * buffer.dtype.bytes
                self.memory[buffer] = np.full(nbytes, 255, np.uint8).view(buffer.dtype.value)
            with np.errstate(all="ignore"):
                self.statements(self.kernel.body, point)

    def numbers(self, indices, axes=()):
        return [index.evaluate(self.sizes, axes) for index in indices]

    def holds(self, conditions, axes, shape=()):
        holds = np.ones(shape, bool)
        for margin in self.numbers(conditions, axes):
            holds = holds & (margin >= 0)
        return holds

    def statements(self, body, outer):
        for statement in body:
            if not isinstance(statement, Loop):
                self.op(statement, outer)
                continue
            for turn in range(statement.count.evaluate(self.sizes)):
                if self.holds(statement.where, (*outer, turn)):
                    self.statements(statement.body, (*outer, turn))

    def op(self, op, outer):
        shape, rank = self.numbers(op.extents), len(op.parallel)
        axes = (*outer, *np.indices(shape, sparse=True))
        live = self.holds(op.where, axes, shape)
        edges = (c for c in op.where if max(c.axes, default=-1) < op.depth + rank)
        written = self.holds(edges, axes, shape[:rank] + [1] * len(op.reduced))
        at = self.addresses(op.write, axes, written)
        self.held = sum(self.memory[buffer].nbytes for buffer in self.kernel.scratch)
        self.bytes_written += self.stage(op.result, at)

        values = {}
        for node in op.nodes:
            value = self.scalar(node, [values[arg] for arg in node.args], axes, live)
            values[node] = np.asarray(value).astype(node.dtype.value)
        terms = [values[value] for value in op.values]
        if op.kind is Kind.MAP:
            result = terms[0]
        elif op.kind is Kind.CONTRACT:
            result = self.product(terms, live, rank)
        elif op.kind is Kind.REDUCE:
            terms = np.where(live, terms[0], op.combiner.identity(op.result.dtype).detail)
            reduced = tuple(range(rank, len(shape)))
            result = COMBINERS[op.combiner.value].reduce(terms, reduced, keepdims=True)
        else:
            raise DeviceError(f"the toy chip has no {op.kind.value}")
        result, memory = np.broadcast_to(result, written.shape)[written], self.memory[op.result]
        memory[at] = COMBINERS[op.combiner.value](memory[at], result) if op.resume else result

    def addresses(self, access, axes, live):
        return np.broadcast_to(access.address.evaluate(self.sizes, axes), live.shape)[live]

    def stage(self, tensor, addresses):
        """Find room in the scratchpad for these elements, and say how many bytes must move."""
        moved = len(np.unique(addresses)) * tensor.dtype.bytes * (tensor.space is Space.GLOBAL)
        self.held += moved
        if self.held > self.capacity:
            raise DeviceError(f"{self.held} bytes overflow a scratchpad of {self.capacity}")
        return moved

    def scalar(self, node, args, axes, live):
        match node.op:
            case "const":
                return node.detail
            case "index":
                return node.detail.evaluate(self.sizes, axes)
            case "holds":
                return self.holds([node.detail], axes)
            case "cast":
                return args[0]
            case "narrow":
                return args[0].astype(node.detail.value)
            case "bitcast":
                return args[0].view(node.dtype.value)
            case "read" if not args:
                access, lanes = node.detail, np.zeros(live.shape, node.dtype.value)
                live = live & self.holds(access.guards, axes)
                at = self.addresses(access, axes, live)
                self.bytes_read += self.stage(access.tensor, at)
                lanes[live] = self.memory[access.tensor][at]
                return lanes
            case name if name in FUNCTIONS:
                return FUNCTIONS[name](*args)
        raise DeviceError(f"the toy chip cannot compute this '{node.op}'")

    def product(self, operands, live, rank):
        """The unit adds `k` products to each of `m` x `n` sums at a time."""
        terms = np.where(live, operands[0] * operands[1], 0)
        *rows, columns = terms.shape[:rank]
        terms = terms.reshape(*rows, columns, -1)
        sums = np.zeros(terms.shape[:-1], terms.dtype)
        for start in range(0, terms.shape[-1], UNIT.k):
            sums += terms[..., start : start + UNIT.k].sum(-1)
            self.matrix_instructions += -(-np.prod(rows) // UNIT.m) * -(-columns // UNIT.n)
        return sums.reshape(sums.shape + (1,) * (live.ndim - rank))
