"""Greedy decoding as one ONNX model: a Loop around the zoo's GPT-2."""

import numpy as np
import onnx
from onnx import TensorProto, helper

from zoo import zoo


def greedy_decoder():
    """Takes a first token and a stop token. Gives up to 64 tokens that follow."""
    gpt2 = zoo.make("gpt2")
    step = gpt2.graph
    caches = [info.name for info in step.input][3:]
    presents = [info.name for info in step.output][1:]

    def tensor(name, dtype=TensorProto.INT64, shape=None):
        return helper.make_tensor_value_info(name, dtype, shape)

    def floats(names):
        return [tensor(name, TensorProto.FLOAT) for name in names]

    choose = [
        helper.make_node("ArgMax", ["logits"], ["token"], axis=-1, keepdims=0),
        helper.make_node("Concat", ["attention_mask", "loop.one"], ["longer_mask"], axis=1),
        helper.make_node("Add", ["position_ids", "loop.one"], ["next_position"]),
        helper.make_node("ReduceMax", ["token"], ["chosen"], keepdims=0),
        helper.make_node("Equal", ["chosen", "stop"], ["stopped"]),
        helper.make_node("Not", ["stopped"], ["more"]),
    ]
    body = helper.make_graph(
        [*step.node, *choose],
        "step",
        [tensor("trip", shape=[]), tensor("go", TensorProto.BOOL, [])]
        + [tensor(name) for name in ("input_ids", "attention_mask", "position_ids")]
        + floats(caches),
        [tensor("more", TensorProto.BOOL)]
        + [tensor(name) for name in ("token", "longer_mask", "next_position")]
        + [*floats(presents), tensor("chosen")],
    )
    constants = {
        "loop.one": np.ones((1, 1), np.int64),
        "loop.zero": np.zeros((1, 1), np.int64),
        "loop.empty": np.zeros((1, 12, 0, 64), np.float32),
        "limit": np.array(64),
        "loop.true": np.array(True),
    }
    starts = ["first", "loop.one", "loop.zero", *["loop.empty"] * len(caches)]
    finals = [f"final.{number}" for number in range(len(starts))]
    loop = helper.make_node("Loop", ["limit", "loop.true", *starts], [*finals, "tokens"], body=body)
    graph = helper.make_graph(
        [loop],
        "greedy",
        [tensor("first", shape=[1, 1]), tensor("stop", shape=[])],
        [tensor("tokens")],
        [*step.initializer, *(onnx.numpy_helper.from_array(a, n) for n, a in constants.items())],
    )
    return helper.make_model(graph, opset_imports=gpt2.opset_import, ir_version=gpt2.ir_version)
