"""Explicit SIMD: run a Python function once to write a kernel's LLVM code.

LLVM's own vectoriser gives up on loops that round, pack and reduce together, so the CPU kernels say what goes
in each lane. As in Triton, a `Value` stands for a number or a vector that exists when the kernel runs, and
everything else (`if codec.symmetric`, a `for` over a list) is decided while it compiles. LLVM splits the
vectors to fit the machine: one AVX-512 register, two of AVX2, four of NEON.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

from llvmlite import ir  # type: ignore[import-untyped]

LANES = 16

Type = Any  # llvmlite has no annotations
F16, F32, F64 = ir.HalfType(), ir.FloatType(), ir.DoubleType()
I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))

_builder: ContextVar[Any] = ContextVar("builder")


def _arithmetic(on_integers: str, on_floats: str = "") -> Callable[[Value, Value | float], Value]:
    def apply(self: Value, other: Value | float) -> Value:
        instruction = getattr(_builder.get(), on_integers if self.is_integer else on_floats)
        return Value(instruction(self.code, self.like(other).code))

    return apply


def _comparison(symbol: str) -> Callable[[Value, Value | float], Value]:
    def apply(self: Value, other: Value | float) -> Value:
        builder = _builder.get()
        instruction = builder.icmp_signed if self.is_integer else builder.fcmp_ordered
        return Value(instruction(symbol, self.code, self.like(other).code))

    return apply


class Value:
    """A scalar or a vector. Float arithmetic is IEEE, never reordered; `>>` shifts in zeros."""

    def __init__(self, code: Any) -> None:
        self.code = code
        self.lanes: int | None = code.type.count if isinstance(code.type, ir.VectorType) else None
        self.element: Type = code.type.element if self.lanes else code.type
        self.is_integer = isinstance(self.element, ir.IntType)

    __add__ = __radd__ = _arithmetic("add", "fadd")
    __mul__ = __rmul__ = _arithmetic("mul", "fmul")
    __sub__ = _arithmetic("sub", "fsub")
    __truediv__ = _arithmetic("", "fdiv")
    __floordiv__ = _arithmetic("udiv")
    __mod__ = _arithmetic("urem")
    __and__ = _arithmetic("and_")
    __or__ = _arithmetic("or_")
    __lshift__ = _arithmetic("shl")
    __rshift__ = _arithmetic("lshr")
    __lt__ = _comparison("<")
    __gt__ = _comparison(">")
    equals = _comparison("==")

    def __bool__(self) -> bool:
        raise TypeError("a Value is not known while compiling: use where() or loop()")

    def __neg__(self) -> Value:
        return Value(_builder.get().fneg(self.code))

    def __abs__(self) -> Value:
        return (self.view(I32) & 0x7FFFFFFF).view(F32)

    def like(self, other: Value | float) -> Value:
        """`other` in this value's shape; a Python number takes its type too."""
        if not isinstance(other, Value):
            other = constant(other, self.element)
        return other.broadcast(self.lanes) if self.lanes and not other.lanes else other

    def broadcast(self, lanes: int = LANES) -> Value:
        single = ir.Constant(ir.VectorType(self.element, 1), None)
        return Value(_builder.get().insert_element(single, self.code, I32(0))).shuffle([0] * lanes)

    def shuffle(self, indices: Sequence[int], other: Value | None = None) -> Value:
        """The chosen lanes of this vector followed by `other`."""
        mask = ir.Constant(ir.VectorType(I32, len(indices)), list(indices))
        return Value(_builder.get().shuffle_vector(self.code, (self if other is None else other).code, mask))

    def where(self, condition: Value, otherwise: Value | float) -> Value:
        return Value(_builder.get().select(condition.code, self.code, self.like(otherwise).code))

    def min(self, other: Value | float) -> Value:
        return self.where(self < other, other)

    def max(self, other: Value | float) -> Value:
        return self.where(self > other, other)

    def clamp(self, lowest: float, highest: float) -> Value:
        return self.max(lowest).min(highest)

    def round(self) -> Value:
        """The nearest integer, ties to even."""
        return self._call("rint")

    def multiply_add(self, factor: Value | float, addend: Value) -> Value:
        """One instruction where the machine has it, so only for results that may differ in the last bit."""
        return self._call("fmuladd", self.like(factor), addend)

    def view(self, element: Type) -> Value:
        """The same bits as another type."""
        lanes = self.lanes and self.lanes * _bits(self.element) // _bits(element)
        return Value(_builder.get().bitcast(self.code, _shaped(element, lanes)))

    def to(self, element: Type, *, signed: bool = False) -> Value:
        """An integer at another width or as a float, or a float at another width."""
        if element == self.element:
            return self
        wider = _bits(element) > _bits(self.element)
        if not self.is_integer:
            name = "fpext" if wider else "fptrunc"
        elif isinstance(element, ir.IntType):
            name = ("sext" if signed else "zext") if wider else "trunc"
        else:
            name = "sitofp"
        return Value(getattr(_builder.get(), name)(self.code, _shaped(element, self.lanes)))

    def _call(self, name: str, *others: Value) -> Value:
        builder, arguments = _builder.get(), [value.code for value in (self, *others)]
        signature = ir.FunctionType(self.code.type, [argument.type for argument in arguments])
        function = builder.module.declare_intrinsic(f"llvm.{name}.v{self.lanes}f32", (), signature)
        return Value(builder.call(function, arguments))


class Variable:
    """A value that changes from one turn of a `loop` to the next."""

    def __init__(self, initial: Value) -> None:
        with (builder := _builder.get()).goto_entry_block():
            self._slot = builder.alloca(initial.code.type)
        self.value = initial

    @property
    def value(self) -> Value:
        return Value(_builder.get().load(self._slot))

    @value.setter
    def value(self, value: Value) -> None:
        _builder.get().store(value.code, self._slot)


class Array:
    """Memory at an address, indexed in elements and without bounds checks."""

    def __init__(self, address: Value, element: Type) -> None:
        self.element = element
        self._start = _builder.get().inttoptr(address.code, element.as_pointer())

    @classmethod
    def on_stack(cls, element: Type, length: int) -> Array:
        """Made and zeroed once, on entry."""
        builder = _builder.get()
        with builder.goto_entry_block():
            slot = builder.alloca(ir.ArrayType(element, length))
            slot.align = 64
            # LLVM would take a store of so many zeros apart, for seconds.
            start, size_bytes = builder.bitcast(slot, I8.as_pointer()), I64(length * _bits(element) // 8)
            memset = builder.module.declare_intrinsic("llvm.memset", [start.type, I64])
            builder.call(memset, [start, I8(0), size_bytes, ir.IntType(1)(0)])
        return cls(Value(builder.ptrtoint(slot, I64)), element)

    def __getitem__(self, index: Value | int) -> Value:
        return Value(_builder.get().load(self._pointer(index, self.element), align=1))

    def load(self, index: Value | int, lanes: int = LANES) -> Value:
        return Value(_builder.get().load(self._pointer(index, _shaped(self.element, lanes)), align=1))

    def store(self, index: Value | int, value: Value) -> None:
        _builder.get().store(value.code, self._pointer(index, value.code.type), align=1)

    def load_first(self, index: Value, count: Value) -> Value:
        """A vector whose first `count` lanes come from here; the memory after them is not touched."""
        buffer = Array.on_stack(self.element, LANES)
        self._copy(self._pointer(index, I8), buffer._pointer(0, I8), count)
        return buffer.load(0)

    def store_first(self, index: Value, value: Value, count: Value) -> None:
        buffer = Array.on_stack(self.element, LANES)
        buffer.store(0, value)
        self._copy(buffer._pointer(0, I8), self._pointer(index, I8), count)

    def _copy(self, source: Any, destination: Any, count: Value) -> None:
        builder, size_bytes = _builder.get(), _bits(self.element) // 8
        memcpy = builder.module.declare_intrinsic("llvm.memcpy", [destination.type, source.type, I64])
        with builder.if_else(count.equals(LANES).code, likely=True) as branches:
            for branch, length in zip(branches, (_index(LANES), count), strict=True):
                with branch:  # a constant length compiles to one vector move
                    builder.call(memcpy, [destination, source, (length * size_bytes).code, ir.IntType(1)(0)])

    def _pointer(self, index: Value | int, pointee: Type) -> Any:
        builder = _builder.get()
        return builder.bitcast(builder.gep(self._start, [_index(index).code]), pointee.as_pointer())


def constant(number: float, element: Type) -> Value:
    return Value(ir.Constant(element, number))


def full(number: float, element: Type = F32) -> Value:
    return constant(number, element).broadcast()


def lane_indices() -> Value:
    return Value(ir.Constant(ir.VectorType(I32, LANES), list(range(LANES))))


def loop(stop: Value | int, step: Value | int = 1) -> Iterator[Value]:
    """`range(0, stop, step)` in the kernel. Python runs the body once, to write it."""
    builder, index = _builder.get(), Variable(_index(0))
    test, body, end = (builder.append_basic_block(name) for name in ("test", "body", "end"))
    builder.branch(test)
    builder.position_at_end(test)
    current = index.value
    builder.cbranch((current < stop).code, body, end)
    builder.position_at_end(body)
    yield current
    index.value = Value(builder.add(current.code, _index(step).code, flags=["nsw"]))
    builder.branch(test)
    builder.position_at_end(end)


def reduce_each(vectors: Sequence[Value], combine: Callable[[Value, Value], Value]) -> Value:
    """One vector whose lane i combines all lanes of `vectors[i]`: 15 steps for all 16, not 4 for each."""
    # The step with the most pairs joins halves, which takes no shuffle where a vector is two registers.
    while span := len(vectors) // 2:
        pairs = zip(vectors[:span], vectors[span:], strict=True)
        vectors = [combine(*_exchange(a, b, span)) for a, b in pairs]
    return vectors[0]


def transposed(vectors: Sequence[Value]) -> list[Value]:
    """Lane j of vector i becomes lane i of vector j."""
    vectors = list(vectors)
    for span in (8, 4, 2, 1):
        for index in range(LANES):
            if not index & span:
                vectors[index], vectors[index + span] = _exchange(vectors[index], vectors[index + span], span)
    return vectors


def _exchange(a: Value, b: Value, span: int) -> tuple[Value, Value]:
    """The odd runs of `span` lanes in `a` change places with the even ones in `b`."""
    left = [lane + (LANES - span if lane & span else 0) for lane in range(LANES)]
    return a.shuffle(left, b), a.shuffle([lane + span for lane in left], b)


def _index(index: Value | int) -> Value:
    return index if isinstance(index, Value) else constant(index, I64)


def _shaped(element: Type, lanes: int | None) -> Type:
    return ir.VectorType(element, lanes) if lanes else element


def _bits(element: Type) -> int:
    return int(element.width if isinstance(element, ir.IntType) else {F16: 16, F32: 32, F64: 64}[element])


def emit(function: Any, body: Callable[..., None]) -> None:
    """Write `body`'s code into an empty LLVM function."""
    builder = ir.IRBuilder(function.append_basic_block("entry"))
    start = builder.append_basic_block("start")
    builder.branch(start)
    builder.position_at_end(start)
    token = _builder.set(builder)
    try:
        body(*map(Value, function.args))
    finally:
        _builder.reset(token)
    builder.ret_void()
