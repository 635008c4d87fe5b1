"""The kind of TensorRT layer that stands nearest to each ONNX operator."""

from __future__ import annotations

from typing import Any

from glassrt.trt.enums import LayerType

_OPERATORS = {
    "ACTIVATION": """Celu Clip Elu Gelu HardSigmoid HardSwish LeakyRelu Mish Relu Selu Sigmoid
        Softplus Softsign Tanh ThresholdedRelu""",
    "CAST": "Cast CastLike",
    "CONCATENATION": "Concat",
    "CONDITIONAL_OUTPUT": "If",
    "CONSTANT": "Constant",
    "CONVOLUTION": "Conv",
    "CUMULATIVE": "CumSum",
    "DECONVOLUTION": "ConvTranspose",
    "DEQUANTIZE": """DequantizeLinear TRT_FP8DequantizeLinear TRT_INT4DequantizeLinear
        TRT_MXFP8DequantizeLinear""",
    "EINSUM": "Einsum",
    "ELEMENTWISE": """Add And Div Equal Greater GreaterOrEqual Less LessOrEqual Max Mean Min Mod
        Mul Or Pow Sub Sum Xor""",
    "FILL": "ConstantOfShape Range RandomNormal RandomUniform",
    "GATHER": "Gather GatherElements GatherND",
    "GRID_SAMPLE": "GridSample",
    "IDENTITY": "Dropout Identity",
    "LOOP_OUTPUT": "GRU Loop LSTM RNN Scan",
    "LRN": "LRN",
    "MATRIX_MULTIPLY": "Gemm MatMul",
    "NMS": "NonMaxSuppression",
    "NON_ZERO": "NonZero",
    "NORMALIZATION": "GroupNormalization InstanceNormalization LayerNormalization",
    "ONE_HOT": "OneHot",
    "PARAMETRIC_RELU": "PRelu",
    "POOLING": "AveragePool GlobalAveragePool GlobalMaxPool LpPool MaxPool",
    "QUANTIZE": """QuantizeLinear TRT_FP8QuantizeLinear TRT_INT4QuantizeLinear
        TRT_MXFP8QuantizeLinear""",
    "REDUCE": "ReduceL1 ReduceL2 ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum",
    "RESIZE": "Resize Upsample",
    "REVERSE_SEQUENCE": "ReverseSequence",
    "SCALE": "BatchNormalization",
    "SCATTER": "Scatter ScatterElements ScatterND",
    "SELECT": "Where",
    "SHAPE": "Shape Size",
    "SHUFFLE": "DepthToSpace Flatten Reshape SpaceToDepth Transpose",
    "SLICE": "Expand Pad Slice Split Tile",
    "SOFTMAX": "LogSoftmax Softmax",
    "SQUEEZE": "Squeeze",
    "TOPK": "ArgMax ArgMin TopK",
    "UNARY": """Abs Acos Asin Atan Ceil Cos Cosh Erf Exp Floor IsInf IsNaN Log Neg Not Reciprocal
        Round Sign Sin Sinh Sqrt Tan""",
    "UNSQUEEZE": "Unsqueeze",
}
_TYPES = {op: LayerType[kind] for kind, ops in _OPERATORS.items() for op in ops.split()}


def layer_type(operator: str) -> Any:
    return _TYPES.get(operator, LayerType.PLUGIN_V3)
