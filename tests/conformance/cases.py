"""Selects ONNX's node tests, and keeps them on disk: generating them takes several seconds."""

import dataclasses
import functools
import json
import os
import tempfile
import warnings
import zipfile
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
from onnx import numpy_helper

# Expected values are computed as the tests are generated, so they depend on all three.
_VERSIONS = "-".join(package.__version__ for package in (onnx, np, ml_dtypes))
CACHE = Path(tempfile.gettempdir()) / f"glassrt-node-tests-{os.getuid()}-{_VERSIONS}.zip"
_LEFT_OUT = ("Random", "Bernoulli", "Multinomial", "ImageDecoder")
# Their expected values hold rounding noise where the exact result is 0.
_FOURIER, _FOURIER_ATOL = {"DFT", "STFT"}, 1e-3


@dataclasses.dataclass
class Case:
    name: str
    model: onnx.ModelProto
    data_sets: list[tuple[list[np.ndarray], list[np.ndarray]]]
    rtol: float
    atol: float


def names():
    """Tests with only non-string tensors and standard operators, and nothing random."""
    return list(_open()[1])


def load(name):
    archive, index = _open()
    model = onnx.load_model_from_string(archive.read(name))

    def tensors(key):
        holder = onnx.GraphProto.FromString(archive.read(key))
        return [numpy_helper.to_array(tensor) for tensor in holder.initializer]

    rtol, atol, count = index[name]
    data_sets = [(tensors(f"{name}/{i}/in"), tensors(f"{name}/{i}/out")) for i in range(count)]
    return Case(name, model, data_sets, rtol, atol)


@functools.cache
def _open():
    if not CACHE.exists():
        _generate()
    archive = zipfile.ZipFile(CACHE)
    return archive, json.loads(archive.read("index.json"))


def _generate():
    from onnx.backend.test.loader import load_model_tests

    with warnings.catch_warnings(action="ignore"):
        tests = sorted(filter(_selected, load_model_tests(kind="node")), key=lambda t: t.name)
    index = {}
    with (
        tempfile.NamedTemporaryFile(dir=CACHE.parent, delete=False) as file,
        zipfile.ZipFile(file, "w") as archive,
    ):
        for test in tests:
            fourier = any(node.op_type in _FOURIER for node in _nodes(test.model.graph))
            atol = _FOURIER_ATOL if fourier else test.atol
            index[test.name] = test.rtol, atol, len(test.data_sets)
            archive.writestr(test.name, test.model.SerializeToString())
            for i, (inputs, outputs) in enumerate(test.data_sets):
                archive.writestr(f"{test.name}/{i}/in", _serialize(inputs))
                archive.writestr(f"{test.name}/{i}/out", _serialize(outputs))
        archive.writestr("index.json", json.dumps(index))
    os.replace(file.name, CACHE)


def _serialize(items):
    tensors = [
        x if isinstance(x, onnx.TensorProto) else numpy_helper.from_array(np.asarray(x))
        for x in items
    ]
    return onnx.GraphProto(initializer=tensors).SerializeToString()


def _nodes(graph):
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from _nodes(attribute.g)


def _selected(test):
    graph = test.model.graph
    types = [info.type for info in (*graph.input, *graph.output)]
    random_dropout = "training_dropout" in test.name and "zero_ratio" not in test.name
    return (
        all(t.HasField("tensor_type") for t in types)
        and all(t.tensor_type.elem_type != onnx.TensorProto.STRING for t in types)
        and all(node.domain in ("", "ai.onnx") for node in _nodes(graph))
        and not any(node.op_type.startswith(_LEFT_OUT) for node in _nodes(graph))
        and not random_dropout
    )
