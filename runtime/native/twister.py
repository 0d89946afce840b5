"""Coin flips from the Mersenne Twister MT19937, a vector of words at a time."""

from llvmlite import ir

from npucc.runtime.native.emitter import Emitter, Word

STATE_WORDS = 624
FRACTION_BITS = 53

_STATE_BYTES = 4 * STATE_WORDS
_FAR = 397  # the recurrence's middle term
_LANES = 16
_WORDS, _PAIRS = ir.VectorType(ir.IntType(32), _LANES), ir.VectorType(ir.IntType(64), _LANES // 2)
_FLIPS = ir.VectorType(ir.IntType(8), _LANES // 2)


def emit(module: ir.Module) -> None:
    """Define flip(state, used, flips, count, bound), which returns how many words are then used.

    `state` is the address of the 32-bit words, of which the first `used` are spent, at least one.
    Each byte of `flips` takes two more, the high one first, and says whether their low
    `FRACTION_BITS` are below `bound`.
    """
    _Twister(module, "flip", 5).emit()


class _Twister(Emitter):
    def emit(self) -> None:
        """Each round makes the next state right after this one, and spends a state's worth."""
        state, used, flips, count, bound = self.arguments
        words, staged, spent = self.stack(STATE_WORDS), self.stack(STATE_WORDS // 16), self.stack(1)
        following = self.add(words, _STATE_BYTES)
        self.call("memcpy", words, state, _STATE_BYTES)
        self.store(used, spent)
        bounds = self._splat(bound)
        with self.loop() as (turn, leave_if):
            done = self.mul(turn, STATE_WORDS // 2)
            leave_if(self.compare(done, ">=", count))
            with self.each(STATE_WORDS // _LANES) as step:
                self._advance(self.add(words, self.mul(step, 4 * _LANES)))
            first = self.add(words, self.mul(self.load(spent), 4))
            with self.each(STATE_WORDS // _LANES) as step:
                heads = self._heads(self._read(self.add(first, self.mul(step, 4 * _LANES))), bounds)
                self._write(heads, self.add(staged, self.mul(step, _LANES // 2)))
            taken = self.min(self.sub(count, done), STATE_WORDS // 2)
            self.call("memcpy", self.add(flips, done), staged, taken)
            self.store(self.add(self.load(spent), self.mul(taken, 2)), spent)
            with self.when(self.compare(self.load(spent), ">", STATE_WORDS)):
                self.call("memcpy", words, following, _STATE_BYTES)
                self.store(self.sub(self.load(spent), STATE_WORDS), spent)
        self.call("memcpy", state, words, _STATE_BYTES)
        self.ret(self.load(spent))

    def _advance(self, at: ir.Value) -> None:
        b = self._builder
        own, after, far = (self._read(self.add(at, 4 * ahead)) for ahead in (0, 1, _FAR))
        joined = b.or_(b.and_(own, _WORDS(1 << 31)), b.and_(after, _WORDS((1 << 31) - 1)))
        if_odd = b.and_(b.neg(b.and_(after, _WORDS(1))), _WORDS(0x9908B0DF))
        self._write(
            b.xor(b.xor(far, b.lshr(joined, _WORDS(1))), if_odd), self.add(at, _STATE_BYTES)
        )

    def _heads(self, y: ir.Value, bounds: ir.Value) -> ir.Value:
        b = self._builder
        y = b.xor(y, b.lshr(y, _WORDS(11)))
        y = b.xor(y, b.and_(b.shl(y, _WORDS(7)), _WORDS(0x9D2C5680)))
        y = b.xor(y, b.and_(b.shl(y, _WORDS(15)), _WORDS(0xEFC60000)))
        y = b.xor(y, b.lshr(y, _WORDS(18)))
        pairs = b.bitcast(b.shuffle_vector(y, y, _WORDS([n ^ 1 for n in range(_LANES)])), _PAIRS)
        fractions = b.and_(pairs, _PAIRS((1 << FRACTION_BITS) - 1))
        return b.zext(b.icmp_signed("<", fractions, bounds), _FLIPS)

    def _splat(self, word: ir.Value) -> ir.Value:
        vector = _PAIRS(None)
        for lane in range(_PAIRS.count):
            vector = self._builder.insert_element(vector, word, ir.IntType(32)(lane))
        return vector

    def _read(self, address: Word) -> ir.Value:
        return self._builder.load(self._pointer(address, 0), align=4, typ=_WORDS)

    def _write(self, vector: ir.Value, address: Word) -> None:
        self._builder.store(vector, self._pointer(address, 0), align=4)
