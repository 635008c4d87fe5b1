"""Device functions that kernels may call. Each is included in the kernels that name it."""

# One thread asks L2 for a range. Plain Triton has no way to say so.
_PREFETCH = '''def prefetch(address, nbytes):
    tl.inline_asm_elementwise(
        """{ .reg .pred p; mov.u32 $0, %tid.x; setp.eq.u32 p, $0, 0; setp.gt.and.s32 p, $2, 0, p;
        @p cp.async.bulk.prefetch.L2.global [$1], $2; }""",
        "=&r,l,r", [address.to(tl.int64), nbytes], tl.int32, is_pure=False, pack=1)'''

# Good to 11 bits, which is all that a half-precision result keeps.
_QUICK_TANH = """def quick_tanh(x):
    return tl.inline_asm_elementwise(
        "tanh.approx.f32 $0, $1;", "=f,f", [x], tl.float32, is_pure=True, pack=1)"""

# The assembler makes this one instruction, which rounds, saturates and packs two values.
_ROUND_TO_INT8 = '''def round_to_int8(x):
    return tl.inline_asm_elementwise(
        """{ .reg .s32 a, b, both; cvt.rni.s32.f32 a, $1; cvt.rni.s32.f32 b, $2;
        cvt.pack.sat.s8.s32.b32 both, b, a, 0; cvt.u16.u32 $0, both; }""",
        "=h,f,f", [x], tl.int8, is_pure=True, pack=2)'''

# (rotated right & mask) ^ flipped, for the two 16-bit words of a register at once. The mask must
# drop the bits that cross from one word to the other.
_MOVE_BITS = """def move_bits(words, right, mask, flipped):
    return tl.inline_asm_elementwise(
        "{ .reg .b32 t; shf.r.wrap.b32 t, $1, $1, $2; lop3.b32 $0, t, $3, $4, 0x6a; }",
        "=r,r,r,r,r", [words, right, mask, flipped], tl.uint16, is_pure=True, pack=2)"""
_RANDOM_BITS = """def random_bits(key, low, high):
    first, second, _, _ = tl.philox(
        key, low.to(tl.uint32), (low >> 32).to(tl.uint32),
        high.to(tl.uint32), (high >> 32).to(tl.uint32), 10)
    return ((second.to(tl.uint64) << 32) | first.to(tl.uint64)).to(tl.int64, bitcast=True)"""

_HELPERS = {
    "prefetch": _PREFETCH,
    "quick_tanh": _QUICK_TANH,
    "round_to_int8": _ROUND_TO_INT8,
    "move_bits": _MOVE_BITS,
    "random_bits": _RANDOM_BITS,
}

# Volta has neither of those two instructions.
_ON_VOLTA = {
    "quick_tanh": """def quick_tanh(x):
    return libdevice.tanh(x)""",
    "round_to_int8": """def round_to_int8(x):
    steps = tl.where(x == x, libdevice.rint(x), 0.0)
    return tl.minimum(tl.maximum(steps, -128.0), 127.0).to(tl.int8)""",
}


def helpers_for(architecture: int) -> dict[str, str]:
    return _HELPERS if architecture >= 75 else _HELPERS | _ON_VOLTA
