"""One thread's instructions.

A pair is two 16-bit values in an int32, and a quad is four pairs: one 16-byte unit. Eight FP8 values are two words.
"""

from typing import Any, TypeAlias

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ... import compat

Quad: TypeAlias = gl.tuple

_inline_asm: Any = compat.gluon_inline_asm()
_TELLS_ADDRESSES = gl.constexpr(_inline_asm is not None)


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
def shared_address(buffer: gl.shared_memory_descriptor, OFFSET: gl.constexpr) -> gl.tensor:
    """Where a buffer starts. A compiler that cannot be asked must have put it at OFFSET among its allocations."""
    if _TELLS_ADDRESSES:
        address = _inline_asm("mov.u32 $0, $1;", "=r,r", [buffer], gl.int32)
    else:
        address = _pure("mov.u32 $0, global_smem;", "=r", ()) + OFFSET
    return address


@gluon.jit
def own_shared_memory(BYTES: gl.constexpr) -> gl.tensor:
    CODE: gl.constexpr = f"{{ .shared .align 128 .b8 stages[{BYTES}]; mov.u32 $0, stages; }}"
    return _ordered(CODE, "=r", ())


@gluon.jit
def sync_warp() -> None:
    _ordered("bar.warp.sync -1;", "=r", ())


@gluon.jit
def sync_program() -> None:
    """Not for an epilogue, whose program has other warps at other jobs."""
    _ordered("bar.sync 0;", "=r", ())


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
def load_two_words(pointer: gl.tensor, wanted: gl.tensor) -> gl.tuple:
    CODE: gl.constexpr = "mov.b32 $0, 0; mov.b32 $1, 0; @$3 ld.global.v2.b32 {$0, $1}, [$2];"
    operands = pointer.to(gl.int64), wanted
    return gl.inline_asm_elementwise(CODE, "=r,=r,l,b", operands, (gl.int32, gl.int32), is_pure=False, pack=1)


@gluon.jit
def store_two_words(pointer: gl.tensor, words: gl.tuple, wanted: gl.tensor) -> None:
    _ordered("@$4 st.global.v2.b32 [$1], {$2, $3};", "=r,l,r,r,b", (pointer.to(gl.int64), words[0], words[1], wanted))


@gluon.jit
def add_four(pointer: gl.tensor, values: gl.tuple, wanted: gl.tensor) -> None:
    """To fp32 values in memory."""
    operands = (pointer.to(gl.int64), values[0], values[1], values[2], values[3], wanted)
    _ordered("@$6 red.relaxed.gpu.global.add.v4.f32 [$1], {$2, $3, $4, $5};", "=r,l,f,f,f,f,b", operands)


@gluon.jit
def store_word(pointer: gl.tensor, word: gl.tensor, wanted: gl.tensor) -> None:
    _ordered("@$3 st.global.b32 [$1], $2;", "=r,l,r,b", (pointer.to(gl.int64), word, wanted))


@gluon.jit
def load_shared_value(address: gl.tensor, BITS: gl.constexpr = 16) -> gl.tensor:
    CODE: gl.constexpr = f"ld.shared.u{BITS} $0, [$1];"
    return _ordered(CODE, "=r,r", (address,))


@gluon.jit
def store_shared_value(address: gl.tensor, value: gl.tensor, BITS: gl.constexpr) -> None:
    CODE: gl.constexpr = f"st.shared.u{BITS} [$1], $2;"
    _ordered(CODE, "=r,r,r", (address, value))


@gluon.constexpr_function
def _if_bit(bit: int, access: str, bits: int) -> str:
    """Does `access` at address $2 if that bit of word $3 is set, and leaves the next address in $0.

    The next address gets a register of its own: adding in place would wait for each access to have read the last.
    """
    shift = bit - bits // 16
    step = f"shr.u32 t, t, {shift}" if shift >= 0 else "shl.b32 t, t, 1"
    test = f"and.b32 t, $3, {1 << bit}; setp.ne.u32 p, t, 0"
    return f"{{ .reg .pred p; .reg .b32 t; {test}; mov.b32 $1, 0; @p {access}; {step}; add.u32 $0, $2, t; }}"


@gluon.jit
def push(address: gl.tensor, word: gl.tensor, BIT: gl.constexpr, value: gl.tensor, BITS: gl.constexpr) -> gl.tensor:
    """Stores the low BITS of `value` if the word's bit is set, and returns the next address."""
    CODE: gl.constexpr = _if_bit(BIT, f"st.shared.u{BITS} [$2], $4", BITS)
    operands = address, word, value
    return gl.inline_asm_elementwise(CODE, "=r,=r,r,r,r", operands, (gl.int32, gl.int32), is_pure=False, pack=1)[0]


@gluon.jit
def pull(address: gl.tensor, word: gl.tensor, BIT: gl.constexpr, BITS: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """The next address, and the value at this one if the word's bit is set or else zero."""
    CODE: gl.constexpr = _if_bit(BIT, f"ld.shared.u{BITS} $1, [$2]", BITS)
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
def choose_bytes(low: gl.tensor, high: gl.tensor, CHOICE: gl.constexpr) -> gl.tensor:
    """Each hexadecimal digit of CHOICE names one of the eight bytes."""
    CODE: gl.constexpr = f"prmt.b32 $0, $1, $2, {CHOICE};"
    return _pure(CODE, "=r,r,r", (low, high))


@gluon.jit
def pair_of(low: gl.tensor, high: gl.tensor) -> gl.tensor:
    return choose_bytes(low, high, 0x5410)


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
def to_fp8(quad: Quad, FORMAT: gl.constexpr) -> gl.tuple:
    """From fp16 to e4m3 or e5m2. What is too large becomes the largest value."""
    CONVERT: gl.constexpr = f"cvt.rn.satfinite.{FORMAT}x2.f16x2"
    CODE: gl.constexpr = f"{{ .reg .b16 a, b; {CONVERT} a, $1; {CONVERT} b, $2; mov.b32 $0, {{a, b}}; }}"
    return _pure(CODE, "=r,r,r", quad[:2]), _pure(CODE, "=r,r,r", quad[2:])


@gluon.jit
def narrow_to_fp8(values: gl.tuple, FORMAT: gl.constexpr) -> gl.tuple:
    """Likewise, from eight fp32 values."""
    CONVERT: gl.constexpr = f"cvt.rn.satfinite.{FORMAT}x2.f32"
    CODE: gl.constexpr = f"{{ .reg .b16 a, b; {CONVERT} a, $2, $1; {CONVERT} b, $4, $3; mov.b32 $0, {{a, b}}; }}"
    return _pure(CODE, "=r,f,f,f,f", values[:4]), _pure(CODE, "=r,f,f,f,f", values[4:])


@gluon.jit
def from_e4m3(words: gl.tuple) -> Quad:
    """To fp16."""
    LOW: gl.constexpr = "{ .reg .b16 a, b; mov.b32 {a, b}, $1; cvt.rn.f16x2.e4m3x2 $0, a; }"
    HIGH: gl.constexpr = "{ .reg .b16 a, b; mov.b32 {a, b}, $1; cvt.rn.f16x2.e4m3x2 $0, b; }"
    quad: gl.tuple = ()
    for i in gl.static_range(2):
        quad += (_pure(LOW, "=r,r", (words[i],)), _pure(HIGH, "=r,r", (words[i],)))
    return quad


@gluon.jit
def root(value: gl.tensor) -> gl.tensor:
    return gl.inline_asm_elementwise("sqrt.approx.ftz.f32 $0, $1;", "=f,f", (value,), gl.float32, is_pure=True, pack=1)
