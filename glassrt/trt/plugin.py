"""`tensorrt.plugin`: plugins that are written as a few decorated Python functions."""

# ruff: noqa: F401
import importlib as _importlib
import sys as _sys

from glassrt.trt.python_plugins.combinations import AutoTuneCombination
from glassrt.trt.python_plugins.decorators import aot_impl, autotune, impl, op, register
from glassrt.trt.python_plugins.expressions import KernelLaunchParams, ShapeExpr, ShapeExprs, cdiv
from glassrt.trt.python_plugins.expressions import maximum as max
from glassrt.trt.python_plugins.expressions import minimum as min
from glassrt.trt.python_plugins.tensors import (
    Shape,
    SizeTensorDesc,
    Tensor,
    TensorDesc,
    from_shape_expr,
    size_tensor,
)

# A kernel's scalar has the width that its PTX declares, so one class serves for all.
SymExpr = SymIntExpr = SymInt8 = SymInt16 = SymInt32 = ShapeExpr
SymExprs = SymIntExprs = ShapeExprs

if __name__ != "glassrt.trt.plugin":  # a worker process may not know the name `tensorrt`
    _sys.modules[__name__] = _importlib.import_module("glassrt.trt.plugin")
