"""The node tests that GlassRT is known to fail, and why."""

ONNX_VERSION = "1.23"

_HALF_ROUNDING = (
    "The expected values were rounded to float16 after each step. Kernels keep float32 inside, "
    "and one or two of 192 elements end two units in the last place away."
)
_FRACTIONAL_SIZE = (
    "The test aligns the corners of an output whose length is a fraction. GlassRT aligns those "
    "of the real output, and agrees with ONNX Runtime."
)

KNOWN_FAILURES = {
    "test_attention_4d_causal_fp16": _HALF_ROUNDING,
    "test_attention_4d_causal_fp16_expanded": _HALF_ROUNDING,
    "test_attention_4d_fp16": _HALF_ROUNDING,
    "test_maxunpool_export_with_output_shape": (
        "The test's indices ignore `output_shape`. GlassRT takes them as MaxPool gives them for a "
        "tensor of that shape, and agrees with ONNX Runtime."
    ),
    "test_resize_downsample_scales_cubic_align_corners": _FRACTIONAL_SIZE,
    "test_resize_downsample_scales_linear_align_corners": _FRACTIONAL_SIZE,
}
