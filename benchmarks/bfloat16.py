"""The BF16 twin of a heavy model. The zoo has those in FP16, which a precision does not change."""

import ml_dtypes
import onnx
from onnx import TensorProto, numpy_helper

from zoo import zoo


def twin_of(name):
    """The skeleton, with BF16 wherever it has FP16."""
    model = zoo.skeleton(name)
    graph = model.graph
    for _, tensor in zoo.tensors(graph):
        _convert(tensor)
    for info in (*graph.input, *graph.output, *graph.value_info):
        if info.type.tensor_type.elem_type == TensorProto.FLOAT16:
            info.type.tensor_type.elem_type = TensorProto.BFLOAT16
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.name == "to" and attribute.i == TensorProto.FLOAT16:
                attribute.i = TensorProto.BFLOAT16
            elif attribute.type == onnx.AttributeProto.TENSOR:
                _convert(attribute.t)
    return model


def _convert(tensor):
    if tensor.data_type != TensorProto.FLOAT16:
        return
    if tensor.external_data:
        tensor.data_type = TensorProto.BFLOAT16
    else:
        values = numpy_helper.to_array(tensor).astype(ml_dtypes.bfloat16)
        tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))
