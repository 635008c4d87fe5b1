"""The enumerations that layers take."""

from glassrt.trt.enums import _numbered

ActivationType = _numbered(
    "ActivationType",
    """RELU SIGMOID TANH LEAKY_RELU ELU SELU SOFTSIGN SOFTPLUS CLIP HARD_SIGMOID SCALED_TANH
    THRESHOLDED_RELU GELU_ERF GELU_TANH""",
)
AttentionIOForm = _numbered("AttentionIOForm", "PADDED_BHND PACKED_NHD")
AttentionNormalizationOp = _numbered("AttentionNormalizationOp", "NONE SOFTMAX")
BoundingBoxFormat = _numbered("BoundingBoxFormat", "CORNER_PAIRS CENTER_SIZES")
CausalMaskKind = _numbered("CausalMaskKind", "NONE UPPER_LEFT LOWER_RIGHT")
CumulativeOperation = _numbered("CumulativeOperation", "SUM")
ElementWiseOperation = _numbered(
    "ElementWiseOperation", "SUM PROD MAX MIN SUB DIV POW FLOOR_DIV AND OR XOR EQUAL GREATER LESS"
)
FillOperation = _numbered("FillOperation", "LINSPACE RANDOM_UNIFORM RANDOM_NORMAL")
GatherMode = _numbered("GatherMode", "DEFAULT ELEMENT ND")
InterpolationMode = _numbered("InterpolationMode", "NEAREST LINEAR CUBIC")
KVCacheMode = _numbered("KVCacheMode", "LINEAR")
LoopOutput = _numbered("LoopOutput", "LAST_VALUE CONCATENATE REVERSE")
MatrixOperation = _numbered("MatrixOperation", "NONE TRANSPOSE VECTOR")
MoEActType = _numbered("MoEActType", "NONE SILU")
PaddingMode = _numbered(
    "PaddingMode", "EXPLICIT_ROUND_DOWN EXPLICIT_ROUND_UP SAME_UPPER SAME_LOWER"
)
PoolingType = _numbered("PoolingType", "MAX AVERAGE MAX_AVERAGE_BLEND")
ReduceOperation = _numbered("ReduceOperation", "SUM PROD MAX MIN AVG")
ResizeCoordinateTransformation = _numbered(
    "ResizeCoordinateTransformation", "ALIGN_CORNERS ASYMMETRIC HALF_PIXEL"
)
ResizeRoundMode = _numbered("ResizeRoundMode", "HALF_UP HALF_DOWN FLOOR CEIL")
ResizeSelector = _numbered("ResizeSelector", "FORMULA UPPER")
SampleMode = _numbered("SampleMode", "STRICT_BOUNDS WRAP CLAMP FILL REFLECT")
ScaleMode = _numbered("ScaleMode", "UNIFORM CHANNEL ELEMENTWISE")
ScatterMode = _numbered("ScatterMode", "ELEMENT ND")
TopKOperation = _numbered("TopKOperation", "MAX MIN")
TripLimit = _numbered("TripLimit", "COUNT WHILE")
UnaryOperation = _numbered(
    "UnaryOperation",
    """EXP LOG SQRT RECIP ABS NEG SIN COS TAN SINH COSH ASIN ACOS ATAN ASINH ACOSH ATANH CEIL FLOOR
    ERF NOT SIGN ROUND ISINF ISNAN""",
)
