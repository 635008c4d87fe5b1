"""The `tensorrt` module of release 8, on GlassRT: `from glassrt import trt8 as trt`.

Tools tell releases apart by the names that they find, so `glassrt.trt` cannot have release 8's.
Each class here derives from the one of its name there, and all other names are shared.
"""

# ruff: noqa: F401, F403
# mypy: disable-error-code="assignment"
import sys as _sys

from glassrt.trt import *
from glassrt.trt import __getattr__
from glassrt.trt8.bindings import ICudaEngine, IExecutionContext, Runtime
from glassrt.trt8.building import Builder, IBuilderConfig, INetworkDefinition
from glassrt.trt8.enumerations import BuilderFlag, LayerType, PreviewFeature, ResizeMode, SliceMode
from glassrt.trt8.layers import (
    IConvolutionLayer,
    IDeconvolutionLayer,
    IFullyConnectedLayer,
    IPaddingLayer,
    IPoolingLayer,
    IResizeLayer,
    IShapeLayer,
)

__version__ = "8.6.1"  # the release whose interface this follows, since tools choose by it

tensorrt = _sys.modules[__name__]
