"""Writes LLVM functions in which every value, pointers included, is a 64-bit word."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeAlias

import llvmlite.binding as llvm
from llvmlite import ir

WORD = ir.IntType(64)
WORD_BYTES = 8
_POINTER = ir.PointerType()

Word: TypeAlias = ir.Value | int


def _word(value: Word) -> ir.Value:
    return WORD(int(value)) if isinstance(value, int) else value


def object_code(module: ir.Module, tuned: bool = False) -> bytes:
    """Compile for this machine's architecture as quickly as possible, or `tuned` for its CPU."""
    target = llvm.Target.from_triple(llvm.get_process_triple())
    options = (
        {"opt": 2, "features": llvm.get_host_cpu_features().flatten()} if tuned else {"opt": 0}
    )
    machine = target.create_target_machine(**options, reloc="pic", codemodel="small")
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    return machine.emit_object(llvm.parse_assembly(str(module)))


class Emitter:
    """Builds one function. On 64-bit Linux, C passes pointers and integers alike."""

    def __init__(self, module: ir.Module, name: str, arity: int) -> None:
        function = _declared(module, name, arity)
        self._builder = ir.IRBuilder(function.append_basic_block())
        self.arguments = function.args

    def add(self, left: Word, right: Word) -> ir.Value:
        return self._builder.add(_word(left), _word(right))

    def sub(self, left: Word, right: Word) -> ir.Value:
        return self._builder.sub(_word(left), _word(right))

    def mul(self, left: Word, right: Word) -> ir.Value:
        return self._builder.mul(_word(left), _word(right))

    def div(self, left: Word, right: Word) -> ir.Value:
        return self._builder.sdiv(_word(left), _word(right))

    def rem(self, left: Word, right: Word) -> ir.Value:
        return self._builder.srem(_word(left), _word(right))

    def both(self, left: Word, right: Word) -> ir.Value:
        return self._builder.and_(_word(left), _word(right))

    def min(self, left: Word, right: Word) -> ir.Value:
        return self.select(self.compare(left, "<", right), left, right)

    def max(self, left: Word, right: Word) -> ir.Value:
        return self.select(self.compare(left, ">", right), left, right)

    def compare(self, left: Word, relation: str, right: Word) -> ir.Value:
        return self._builder.icmp_signed(relation, _word(left), _word(right))

    def select(self, condition: ir.Value, if_true: Word, if_false: Word) -> ir.Value:
        return self._builder.select(condition, _word(if_true), _word(if_false))

    def c_int(self, value: ir.Value) -> ir.Value:
        """A C int that was returned or loaded as a word, whose upper half is undefined."""
        return self._builder.sext(self._builder.trunc(value, ir.IntType(32)), WORD)

    def stack(self, words: Word) -> ir.Value:
        """The address of stack memory that starts a cache line and lasts until the return."""
        memory = self._builder.alloca(WORD, _word(words))
        memory.align = 64
        return self._builder.ptrtoint(memory, WORD)

    def at(self, address: Word, index: Word) -> ir.Value:
        if isinstance(index, int):  # fewer instructions, because this is compiled at every start
            return self.add(address, index * WORD_BYTES) if index else _word(address)
        return self.add(address, self.mul(index, WORD_BYTES))

    def load(self, address: Word, index: Word = 0) -> ir.Value:
        return self._builder.load_atomic(self._pointer(address, index), "seq_cst", 8, typ=WORD)

    def load_byte(self, address: Word) -> ir.Value:
        byte = self._builder.load(self._pointer(address, 0), typ=ir.IntType(8))
        return self._builder.zext(byte, WORD)

    def store(self, value: Word, address: Word, index: Word = 0) -> None:
        self._builder.store(_word(value), self._pointer(address, index))

    def update(self, operation: str, value: Word, address: Word, index: Word = 0) -> ir.Value:
        """Atomically apply `operation` ("add", "max", "xchg") and return the old value."""
        pointer = self._pointer(address, index)
        return self._builder.atomic_rmw(operation, pointer, _word(value), "seq_cst")

    def replace(self, old: Word, new: Word, address: Word, index: Word = 0) -> ir.Value:
        """Atomically store `new` if `old` is there, and say whether it was."""
        pointer = self._pointer(address, index)
        outcome = self._builder.cmpxchg(pointer, _word(old), _word(new), "seq_cst", "seq_cst")
        return self._builder.extract_value(outcome, 1)

    def function(self, name: str, arity: int) -> ir.Value:
        return self._builder.ptrtoint(_declared(self._builder.module, name, arity), WORD)

    def call(self, callee: str | Word, *arguments: Word) -> ir.Value:
        """Call a function of this module or process by name, or any by its address."""
        if isinstance(callee, str):
            target = _declared(self._builder.module, callee, len(arguments))
        else:
            target = self._builder.inttoptr(_word(callee), _signature(len(arguments)).as_pointer())
        return self._builder.call(target, list(map(_word, arguments)))

    def pause(self) -> None:
        """Tell the core that this is a spin loop."""
        on_x86 = llvm.get_process_triple().startswith("x86")
        name, operands = ("llvm.x86.sse2.pause", []) if on_x86 else ("llvm.aarch64.hint", [1])
        int32 = ir.IntType(32)
        signature = ir.FunctionType(ir.VoidType(), [int32] * len(operands))
        intrinsic = self._builder.module.declare_intrinsic(name, fnty=signature)
        self._builder.call(intrinsic, list(map(int32, operands)))

    def ret(self, value: Word = 0) -> None:
        self._builder.ret(_word(value))

    def require(self, left: Word, relation: str, right: Word) -> None:
        """Return Python's False unless this holds."""
        with self.when(self._builder.not_(self.compare(left, relation, right))):
            self.ret(self.call("PyBool_FromLong", 0))

    @contextmanager
    def when(self, condition: ir.Value) -> Iterator[None]:
        with self._builder.if_then(condition):
            yield

    @contextmanager
    def loop(self) -> Iterator[tuple[ir.Value, Callable[[ir.Value], None]]]:
        """Repeat the body. Gives the iteration's number, and `leave_if(condition)`."""
        builder = self._builder
        before, head, after = builder.block, *(builder.append_basic_block() for _ in range(2))
        builder.branch(head)
        builder.position_at_end(head)
        iteration = builder.phi(WORD)
        iteration.add_incoming(WORD(0), before)

        def leave_if(condition: ir.Value) -> None:
            with self.when(condition):
                builder.branch(after)

        yield iteration, leave_if
        iteration.add_incoming(self.add(iteration, 1), builder.block)
        builder.branch(head)
        builder.position_at_end(after)

    @contextmanager
    def each(self, stop: Word, start: int = 0) -> Iterator[ir.Value]:
        with self.loop() as (iteration, leave_if):
            number = self.add(iteration, start) if start else iteration
            leave_if(self.compare(number, ">=", stop))
            yield number

    def _pointer(self, address: Word, index: Word) -> ir.Value:
        return self._builder.inttoptr(self.at(address, index), _POINTER)


def _signature(arity: int) -> ir.FunctionType:
    return ir.FunctionType(WORD, [WORD] * arity)


def _declared(module: ir.Module, name: str, arity: int) -> ir.Function:
    return module.globals.get(name) or ir.Function(module, _signature(arity), name)
