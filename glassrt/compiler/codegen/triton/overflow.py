"""Device functions that notice a finite value which FP16 cannot hold.

Triton cannot keep a running value for each thread, nor combine a tile without a barrier. So the
flag is a PTX register that the whole kernel shares, and one predicated atomic reports it.
"""

_DECLARE = """def declare_overflow_flag():
    tl.inline_asm_elementwise(
        ".reg .b32 overflowed; mov.b32 overflowed, 0; mov.b32 $0, 0;",
        "=r", [], tl.int32, is_pure=False, pack=1)"""

# Rounded toward zero, a finite value stays finite. So half of the usual result, less that one, is
# positive only after an overflow: a real infinity gives NaN, which saturates to 0.
# Triton pads a lone element to a pair with garbage, so small tiles take theirs one by one.
_NOTE = '''def note_overflow(x, inside):
    if x.numel >= 1024:
        tl.inline_asm_elementwise(
            """{ .reg .b16 a, b; .reg .b32 near, cut;
            PAIR(rn, near) PAIR(rz, cut)
            abs.f16x2 near, near; abs.f16x2 cut, cut; neg.f16x2 cut, cut;
            fma.rn.sat.f16x2 $0, near, $3, cut; or.b32 overflowed, overflowed, $0; }""",
            "=r,f,f,r", [x, tl.where(inside, 0.5, 0.0).to(tl.float16)], tl.float16,
            is_pure=False, pack=2)
    else:
        tl.inline_asm_elementwise(
            """{ .reg .pred p; .reg .f32 size; abs.f32 size, $1; setp.ge.f32 p, size, 65520.0;
            setp.lt.and.f32 p, size, $2, p; selp.b32 $0, 0x3c00, 0, p;
            or.b32 overflowed, overflowed, $0; }""",
            "=r,f,f", [x, tl.where(inside, float("inf"), 0.0)], tl.int32, is_pure=False, pack=1)'''

# The mask is 1.0 in both halves, so that a negative zero does not count.
_REPORT = '''def report_overflow(status, alarm, code):
    tl.inline_asm_elementwise(
        """{ .reg .pred p; .reg .s64 code; cvt.s64.s32 code, $3;
        and.b32 overflowed, overflowed, 0x3c003c00; setp.ne.b32 p, overflowed, 0;
        @p red.global.max.s64 [$1], code; @p st.global.b32 [$2], $3;
        mov.b32 overflowed, 0; mov.b32 $0, 0; }""",
        "=r,l,l,r", [status.to(tl.int64), alarm.to(tl.int64), code], tl.int32,
        is_pure=False, pack=1)'''


def overflow_helpers(architecture: int) -> dict[str, str]:
    note = _NOTE
    for mode, pair in (("rn", "near"), ("rz", "cut")):
        if architecture >= 80:
            code = f"cvt.{mode}.f16x2.f32 {pair}, $2, $1;"
        else:
            code = f"cvt.{mode}.f16.f32 a, $1; cvt.{mode}.f16.f32 b, $2; mov.b32 {pair}, {{a, b}};"
        note = note.replace(f"PAIR({mode}, {pair})", code)
    return {"declare_overflow_flag": _DECLARE, "note_overflow": note, "report_overflow": _REPORT}
