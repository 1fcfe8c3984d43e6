"""One thread's instructions. A pair is two 16-bit values in an int32, and a quad is four pairs: one 16-byte unit."""

from typing import TypeAlias

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

Quad: TypeAlias = gl.tuple


@gluon.jit
def _pure(CODE: gl.constexpr, CONSTRAINTS: gl.constexpr, operands: gl.tuple) -> gl.tensor:
    return gl.inline_asm_elementwise(CODE, CONSTRAINTS, operands, gl.int32, is_pure=True, pack=1)


@gluon.jit
def _ordered(CODE: gl.constexpr, CONSTRAINTS: gl.constexpr, operands: gl.tuple) -> gl.tensor:
    """An instruction that stays in program order. It must have a result, which those without leave unset."""
    return gl.inline_asm_elementwise(CODE, CONSTRAINTS, operands, gl.int32, is_pure=False, pack=1)


@gluon.jit
def thread() -> gl.tensor:
    return _pure("mov.u32 $0, %tid.x;", "=r", ())


@gluon.jit
def lane() -> gl.tensor:
    return thread() & 31


@gluon.jit
def warp() -> gl.tensor:
    return thread() >> 5


@gluon.jit
def compiler_shared_memory() -> gl.tensor:
    """The address from which the compiler places its allocations."""
    return _pure("mov.u32 $0, global_smem;", "=r", ())


@gluon.jit
def own_shared_memory(BYTES: gl.constexpr) -> gl.tensor:
    CODE: gl.constexpr = f"{{ .shared .align 128 .b8 stages[{BYTES}]; mov.u32 $0, stages; }}"
    return _ordered(CODE, "=r", ())


@gluon.jit
def sync_warp() -> None:
    _ordered("bar.warp.sync -1;", "=r", ())


@gluon.jit
def from_lane(value: gl.tensor, source: gl.tensor) -> gl.tensor:
    word = _ordered("shfl.sync.idx.b32 $0, $1, $2, 31, -1;", "=r,r,r", (value.to(gl.int32, bitcast=True), source))
    return word.to(value.dtype, bitcast=True)


@gluon.jit
def warp_sum(value: gl.tensor) -> gl.tensor:
    return _ordered("redux.sync.add.s32 $0, $1, -1;", "=r,r", (value,))


@gluon.jit
def warp_cumsum(value: gl.tensor) -> gl.tensor:
    for step in gl.static_range(5):
        value = _ordered(
            "{ .reg .pred p; shfl.sync.up.b32 $0|p, $1, $2, 0, -1; selp.b32 $0, $0, 0, p; add.s32 $0, $0, $1; }",
            "=r,r,r",
            (value, 1 << step),
        )
    return value


@gluon.jit
def popcount(word: gl.tensor) -> gl.tensor:
    return _pure("popc.b32 $0, $1;", "=r,r", (word,))


@gluon.jit
def _load_quad(SPACE: gl.constexpr, ADDRESS: gl.constexpr, address: gl.tensor, wanted: gl.tensor) -> Quad:
    return gl.inline_asm_elementwise(
        f"mov.b32 $0, 0; mov.b32 $1, 0; mov.b32 $2, 0; mov.b32 $3, 0; @$5 ld.{SPACE}.v4.b32 {{$0, $1, $2, $3}}, [$4];",
        f"=r,=r,=r,=r,{ADDRESS},b",
        (address, wanted),
        (gl.int32, gl.int32, gl.int32, gl.int32),
        is_pure=False,
        pack=1,
    )


@gluon.jit
def load_quad(pointer: gl.tensor, wanted: gl.tensor) -> Quad:
    """Zeros where it is not wanted."""
    return _load_quad("global", "l", pointer.to(gl.int64), wanted)


@gluon.jit
def load_shared_quad(address: gl.tensor, wanted: gl.tensor) -> Quad:
    return _load_quad("shared", "r", address, wanted)


@gluon.jit
def store_quad(pointer: gl.tensor, quad: Quad, wanted: gl.tensor) -> None:
    operands = (pointer.to(gl.int64), quad[0], quad[1], quad[2], quad[3], wanted)
    _ordered("@$6 st.global.v4.b32 [$1], {$2, $3, $4, $5};", "=r,l,r,r,r,r,b", operands)


@gluon.jit
def store_word(pointer: gl.tensor, word: gl.tensor, wanted: gl.tensor) -> None:
    _ordered("@$3 st.global.b32 [$1], $2;", "=r,l,r,b", (pointer.to(gl.int64), word, wanted))


@gluon.jit
def load_shared_value(address: gl.tensor) -> gl.tensor:
    return _ordered("ld.shared.u16 $0, [$1];", "=r,r", (address,))


@gluon.jit
def store_shared_value(address: gl.tensor, value: gl.tensor) -> None:
    _ordered("st.shared.u16 [$1], $2;", "=r,r,r", (address, value))


@gluon.constexpr_function
def _if_bit(bit: int, access: str) -> str:
    """Does `access` at address $2 if that bit of word $3 is set, and leaves the next address in $0.

    The next address gets a register of its own: adding in place would wait for each access to have read the last.
    """
    step = f"shr.u32 t, t, {bit - 1}" if bit else "shl.b32 t, t, 1"
    test = f"and.b32 t, $3, {1 << bit}; setp.ne.u32 p, t, 0"
    return f"{{ .reg .pred p; .reg .b32 t; {test}; mov.b32 $1, 0; @p {access}; {step}; add.u32 $0, $2, t; }}"


@gluon.jit
def push(address: gl.tensor, word: gl.tensor, BIT: gl.constexpr, value: gl.tensor) -> gl.tensor:
    """Stores the low half of `value` if the word's bit is set, and returns the next address."""
    CODE: gl.constexpr = _if_bit(BIT, "st.shared.u16 [$2], $4")
    operands = address, word, value
    return gl.inline_asm_elementwise(CODE, "=r,=r,r,r,r", operands, (gl.int32, gl.int32), is_pure=False, pack=1)[0]


@gluon.jit
def pull(address: gl.tensor, word: gl.tensor, BIT: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """The next address, and the value at this one if the word's bit is set or else zero."""
    CODE: gl.constexpr = _if_bit(BIT, "ld.shared.u16 $1, [$2]")
    return gl.inline_asm_elementwise(CODE, "=r,=r,r,r", (address, word), (gl.int32, gl.int32), is_pure=False, pack=1)


@gluon.jit
def start_copy(address: gl.tensor, pointer: gl.tensor) -> None:
    """Starts one unit on its way to shared memory."""
    _ordered("cp.async.cg.shared.global [$1], [$2], 16;", "=r,r,l", (address, pointer.to(gl.int64)))


@gluon.jit
def finish_copies() -> None:
    _ordered("cp.async.wait_all;", "=r", ())


@gluon.jit
def prefetch(pointer: gl.tensor, wanted: gl.tensor) -> None:
    _ordered("@$2 prefetch.global.L2 [$1];", "=r,l,b", (pointer.to(gl.int64), wanted))


@gluon.jit
def fetch_and_add(counter: gl.tensor, amount: gl.tensor, wanted: gl.tensor) -> gl.tensor:
    return gl.inline_asm_elementwise(
        "mov.b64 $0, 0; @$3 atom.relaxed.gpu.global.add.u64 $0, [$1], $2;",
        "=l,l,l,b",
        (counter.to(gl.int64), amount.to(gl.int64), wanted),
        gl.int64,
        is_pure=False,
        pack=1,
    )


@gluon.jit
def count_one(counter: gl.tensor, wanted: gl.tensor) -> None:
    _ordered("@$2 red.relaxed.gpu.global.add.u64 [$1], 1;", "=r,l,b", (counter.to(gl.int64), wanted))


@gluon.jit
def pair_of(low: gl.tensor, high: gl.tensor) -> gl.tensor:
    return _pure("prmt.b32 $0, $1, $2, 0x5410;", "=r,r,r", (low, high))


@gluon.jit
def nonzero_bits(pair: gl.tensor) -> gl.tensor:
    """Bits 0 and 16 say which of the values have any bit set."""
    return _pure("min.u16x2 $0, $1, $2;", "=r,r,r", (pair, 0x00010001))


@gluon.jit
def pairwise(OPERATION: gl.constexpr, a: gl.tensor, b: gl.tensor, DTYPE: gl.constexpr) -> gl.tensor:
    PAIR: gl.constexpr = "bf16x2" if DTYPE == gl.bfloat16 else "f16x2"
    CODE: gl.constexpr = f"{OPERATION}.{PAIR} $0, $1, $2;"
    return _pure(CODE, "=r,r,r", (a, b))


@gluon.jit
def multiply_add(a: gl.tensor, b: gl.tensor, c: gl.tensor, DTYPE: gl.constexpr) -> gl.tensor:
    PAIR: gl.constexpr = "bf16x2" if DTYPE == gl.bfloat16 else "f16x2"
    CODE: gl.constexpr = f"fma.rn.{PAIR} $0, $1, $2, $3;"
    return _pure(CODE, "=r,r,r,r", (a, b, c))


@gluon.jit
def narrow(low: gl.tensor, high: gl.tensor, DTYPE: gl.constexpr) -> gl.tensor:
    PAIR: gl.constexpr = "bf16x2" if DTYPE == gl.bfloat16 else "f16x2"
    CODE: gl.constexpr = f"cvt.rn.{PAIR}.f32 $0, $2, $1;"
    return _pure(CODE, "=r,f,f", (low, high))


@gluon.jit
def widen(pair: gl.tensor, DTYPE: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    if DTYPE == gl.bfloat16:
        low, high = (pair << 16).to(gl.float32, bitcast=True), (pair & -0x10000).to(gl.float32, bitcast=True)
    else:
        low = pair.to(gl.int16).to(DTYPE, bitcast=True).to(gl.float32)
        high = (pair >> 16).to(gl.int16).to(DTYPE, bitcast=True).to(gl.float32)
    return low, high


@gluon.jit
def widen_quad(quad: Quad, DTYPE: gl.constexpr) -> gl.tuple:
    return widen(quad[0], DTYPE) + widen(quad[1], DTYPE) + widen(quad[2], DTYPE) + widen(quad[3], DTYPE)


@gluon.jit
def narrow_quad(values: gl.tuple, DTYPE: gl.constexpr) -> Quad:
    quad: gl.tuple = ()
    for i in gl.static_range(0, 8, 2):
        quad += (narrow(values[i], values[i + 1], DTYPE),)
    return quad


@gluon.jit
def root(value: gl.tensor) -> gl.tensor:
    return gl.inline_asm_elementwise("sqrt.approx.ftz.f32 $0, $1;", "=f,f", (value,), gl.float32, is_pure=True, pack=1)
