"""The steps of the kernels that work on whole vectors, which Numba does not find by itself.

They are written in LLVM's portable vectors, which it maps to AVX-512, AVX2 or NEON. Only a kernel
can call them. Arrays are contiguous and are read as flat, and positions are not checked.

Numba's cache notices a change to ``kernels.py`` only. So that file holds this one's checksum.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

LANES = 16
"""The numbers in one vector. As float32 they fill a cache line."""

_USUAL_TAPS = (2, 3, 4)
_ROWS_AHEAD = 8
_BYTE, _INT, _FLOAT = ir.IntType(8), ir.IntType(32), ir.FloatType()


class _Vectors:
    """Reads and writes an array of uint8 or float32, as vectors of float32."""

    def __init__(self, context: Any, builder: Any, kind: Any, array: Any, lanes: int) -> None:
        assert kind.layout == "C" and kind.dtype in (types.uint8, types.float32), kind
        self.builder, self.is_bytes = builder, kind.dtype == types.uint8
        self.data = context.make_array(kind)(context, builder, array).data
        self.floats, self.ints = ir.VectorType(_FLOAT, lanes), ir.VectorType(_INT, lanes)
        self.stored = ir.VectorType(_BYTE, lanes) if self.is_bytes else self.floats

    def pointer(self, *offsets: Any) -> Any:
        """Point to the element at the sum of the offsets."""
        pointer = self.data
        for offset in offsets:
            pointer = self.builder.gep(pointer, [offset])
        return self.builder.bitcast(pointer, self.stored.as_pointer())

    def load(self, *offsets: Any) -> Any:
        vector = self.builder.load(self.pointer(*offsets), align=1)
        return self.builder.uitofp(vector, self.floats) if self.is_bytes else vector

    def load_repeated(self, offset: Any) -> Any:
        """Read one float into every lane."""
        return self.repeated(self.builder.load(self.builder.gep(self.data, [offset])))

    def repeated(self, value: Any) -> Any:
        vector = self.builder.insert_element(self.floats(None), value, _INT(0))
        return self.builder.shuffle_vector(vector, vector, self.ints(None))

    def store(self, vector: Any, *offsets: Any) -> None:
        """Write a vector. For bytes it is rounded and clipped."""
        builder = self.builder
        if self.is_bytes:
            vector = builder.fptosi(builder.fadd(vector, self.floats(0.5)), self.ints)
            for beyond, limit in (("<", self.ints(0)), (">", self.ints(255))):
                vector = builder.select(builder.icmp_signed(beyond, vector, limit), limit, vector)
            vector = builder.trunc(vector, self.stored)
        builder.store(vector, self.pointer(*offsets), align=1)

    def prefetch(self, *offsets: Any) -> None:
        """Start to fetch memory that is needed soon. Past the end of the array it does nothing."""
        address = self.builder.bitcast(self.pointer(*offsets), cgutils.voidptr_t)
        kind = ir.FunctionType(ir.VoidType(), [address.type, _INT, _INT, _INT])
        function = self.builder.module.declare_intrinsic("llvm.prefetch", [address.type], kind)
        self.builder.call(function, [address, _INT(0), _INT(2), _INT(1)])  # read, keep, as data


@intrinsic
def pointer_to(typing: Any, address: Any, like: Any) -> Any:
    """Make a pointer to elements of the type that the array ``like`` has."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(signature.return_type))

    return types.CPointer(like.dtype)(types.intp, like), generate


@intrinsic
def weighted_sum(
    typing: Any, target: Any, at: Any, source: Any, start: Any, step: Any, weights: Any, count: Any
) -> Any:
    """Mix runs of ``count`` numbers that lie ``step`` apart. The weights are float32.

    ``target[at + x] = sum(weight * source[start + i * step + x] for i, weight in ...)``
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        _, at, _, start, step, _, count = arguments
        index = count.type

        def add_up(taps: Any, lanes: int) -> None:
            target, source, weights = (
                _Vectors(context, builder, signature.args[i], arguments[i], lanes)
                for i in (0, 2, 5)
            )
            last = builder.sub(count, index(lanes))  # the last vector overlaps the one before it
            with cgutils.for_range_slice(builder, index(0), count, index(lanes)) as (x, _):
                x = builder.select(builder.icmp_signed("<", x, last), x, last)
                if source.is_bytes:
                    source.prefetch(start, builder.mul(index(_ROWS_AHEAD), step), x)
                total = cgutils.alloca_once_value(builder, source.floats(None))
                with cgutils.for_range(builder, taps) as tap:
                    values = source.load(start, builder.mul(tap.index, step), x)
                    term = builder.fmul(
                        weights.load_repeated(tap.index), values, flags=["contract"]
                    )
                    builder.store(
                        builder.fadd(builder.load(total), term, flags=["contract"]), total
                    )
                target.store(builder.load(total), at, x)

        def unrolled(usual: tuple[int, ...]) -> None:
            """Give each usual number of taps a loop of its own, which LLVM unrolls."""
            if not usual:
                add_up(taps, LANES)
                return
            with builder.if_else(builder.icmp_signed("==", taps, index(usual[0]))) as (same, other):
                with same:
                    add_up(index(usual[0]), LANES)
                with other:
                    unrolled(usual[1:])

        taps = context.make_array(signature.args[5])(context, builder, arguments[5]).nitems
        with builder.if_else(builder.icmp_signed("<", count, index(LANES))) as (short, long):
            with short:
                add_up(taps, 1)
            with long:
                unrolled(_USUAL_TAPS)

    index = types.intp
    return types.void(target, index, source, index, index, weights, index), generate


@intrinsic
def transpose(
    typing: Any, target: Any, at: Any, target_step: Any, source: Any, start: Any, step: Any
) -> Any:
    """Transpose a square of `LANES` floats a side.

    ``target[at + i * target_step + j] = source[start + j * step + i]``
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        _, at, target_step, _, start, step = arguments
        target, source = (
            _Vectors(context, builder, signature.args[i], arguments[i], LANES) for i in (0, 3)
        )
        rows = [source.load(start, builder.mul(step, step.type(i))) for i in range(LANES)]
        side = LANES
        while side := side // 2:  # swap two opposite quarters of the square, then of each quarter
            upper = [j - side + LANES if j & side else j for j in range(LANES)]
            lower = [j + LANES if j & side else j + side for j in range(LANES)]
            rows = [
                builder.shuffle_vector(
                    rows[i & ~side], rows[i | side], source.ints(lower if i & side else upper)
                )
                for i in range(LANES)
            ]
        for i, row in enumerate(rows):
            target.store(row, at, builder.mul(target_step, step.type(i)))

    index = types.intp
    return types.void(target, index, index, source, index, index), generate


@intrinsic
def stream_floats(
    typing: Any, floats: Any, pixels: Any, start: Any, stop: Any, mean: Any, std: Any
) -> Any:
    """Set ``floats[start:stop]``, which is whole cache lines, to ``(pixels / 255 - mean) / std``.

    An ordinary store first reads the line that it writes to. These do not, which halves the time.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        _, _, start, stop, mean, std = arguments
        floats, pixels = (
            _Vectors(context, builder, signature.args[i], arguments[i], LANES) for i in (0, 1)
        )
        divides = builder.fcmp_ordered("!=", std, _FLOAT(1))  # dividing is the slowest step
        with cgutils.for_range_slice(builder, start, stop, start.type(LANES)) as (at, _):
            unit = builder.fdiv(pixels.load(at), floats.floats(255.0))
            values = cgutils.alloca_once_value(builder, builder.fsub(unit, floats.repeated(mean)))
            with cgutils.if_unlikely(builder, divides):
                builder.store(builder.fdiv(builder.load(values), floats.repeated(std)), values)
            store = builder.store(builder.load(values), floats.pointer(at), align=4 * LANES)
            store.set_metadata("nontemporal", builder.module.add_metadata([_INT(1)]))
        builder.fence("seq_cst")  # so that other threads see them

    index, number = types.intp, types.float32
    return types.void(floats, pixels, index, index, number, number), generate
