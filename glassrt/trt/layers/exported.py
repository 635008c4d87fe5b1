"""The names that the `tensorrt` module has for layers."""

# ruff: noqa: F401
from glassrt.trt.layers.attention import IAttention, IKVCacheUpdateLayer, IRotaryEmbeddingLayer
from glassrt.trt.layers.attributes import Permutation
from glassrt.trt.layers.base import ILayer
from glassrt.trt.layers.control import (
    IAssertionLayer,
    IConditionLayer,
    IIfConditional,
    IIfConditionalBoundaryLayer,
    IIfConditionalInputLayer,
    IIfConditionalOutputLayer,
    IIteratorLayer,
    ILoop,
    ILoopBoundaryLayer,
    ILoopOutputLayer,
    IRecurrenceLayer,
    ITripLimitLayer,
)
from glassrt.trt.layers.enums import (
    ActivationType,
    AttentionIOForm,
    AttentionNormalizationOp,
    BoundingBoxFormat,
    CausalMaskKind,
    CumulativeOperation,
    ElementWiseOperation,
    FillOperation,
    GatherMode,
    InterpolationMode,
    KVCacheMode,
    LoopOutput,
    MatrixOperation,
    MoEActType,
    PaddingMode,
    PoolingType,
    ReduceOperation,
    ResizeCoordinateTransformation,
    ResizeRoundMode,
    ResizeSelector,
    SampleMode,
    ScaleMode,
    ScatterMode,
    TopKOperation,
    TripLimit,
    UnaryOperation,
)
from glassrt.trt.layers.experts import IMoELayer
from glassrt.trt.layers.indexing import (
    IGatherLayer,
    INMSLayer,
    INonZeroLayer,
    IOneHotLayer,
    IReverseSequenceLayer,
    IScatterLayer,
    ITopKLayer,
)
from glassrt.trt.layers.plugins import IPluginV2Layer, IPluginV3Layer
from glassrt.trt.layers.pointwise import (
    IActivationLayer,
    ICastLayer,
    IElementWiseLayer,
    IIdentityLayer,
    IParametricReLULayer,
    IScaleLayer,
    ISelectLayer,
    IUnaryLayer,
)
from glassrt.trt.layers.products import IEinsumLayer, IMatrixMultiplyLayer
from glassrt.trt.layers.quantization import IDequantizeLayer, IDynamicQuantizeLayer, IQuantizeLayer
from glassrt.trt.layers.reductions import (
    ICumulativeLayer,
    INormalizationLayer,
    IRaggedSoftMaxLayer,
    IReduceLayer,
    ISoftMaxLayer,
)
from glassrt.trt.layers.sampling import IGridSampleLayer, IResizeLayer
from glassrt.trt.layers.shaping import (
    IConcatenationLayer,
    IConstantLayer,
    IFillLayer,
    IShapeLayer,
    IShuffleLayer,
    ISqueezeLayer,
    IUnsqueezeLayer,
)
from glassrt.trt.layers.slicing import ISliceLayer
from glassrt.trt.layers.tensors import ITensor
from glassrt.trt.layers.windows import (
    IConvolutionLayer,
    IDeconvolutionLayer,
    ILRNLayer,
    IPaddingLayer,
    IPoolingLayer,
)
