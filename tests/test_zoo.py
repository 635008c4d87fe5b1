"""Real exported models, against ONNX Runtime."""

import functools
import json
import subprocess
import sys

import numpy as np
import onnx
import pytest

import glassrt
from tests.support.marks import thorough
from tests.support.models import TOLERANCE, assert_matches, oracle
from zoo import zoo

SIZES = {
    "resnet50": [
        {"batch": 1, "height": 224, "width": 224},
        {"batch": 3, "height": 97, "width": 130},
        {"batch": 1, "height": 64, "width": 64},
    ],
    "bert-base": [
        {"batch": 1, "sequence": 128},
        {"batch": 3, "sequence": 77},
        {"batch": 1, "sequence": 1},
    ],
    "token-embedding": [{}],
    "vit-base": [{"batch": 1}, {"batch": 2}],
    "gpt2": [{"batch": 2, "sequence": 1, "past": 37}, {"batch": 1, "sequence": 9, "past": 0}],
    "whisper-tiny-encoder": [{"batch": 1}, {"batch": 2}],
    "detr-resnet50": [
        {"batch": 1, "height": 256, "width": 320},
        {"batch": 2, "height": 289, "width": 256},
    ],
    "nnunet3d": [
        {"batch": 1, "depth": 64, "height": 64, "width": 64},
        {"batch": 1, "depth": 64, "height": 96, "width": 64},
    ],
    "mobilenet-v2": [
        {"batch": 1, "height": 224, "width": 224},
        {"batch": 3, "height": 96, "width": 160},
    ],
}
SIZES["bert-base-dynamo"] = SIZES["bert-base"]
SIZES["deformable-detr"] = SIZES["detr-resnet50"]
# The most launches in FP16.
CORE_MODELS = {"resnet50": 60, "bert-base": 92, "bert-base-dynamo": 92, "token-embedding": 2}
ON_THE_CPU_IN_CI = {
    "fp32": SIZES.keys() - {"nnunet3d", "detr-resnet50", "vit-base"},
    "fp16": {"resnet50", "bert-base", "token-embedding"},
}
# The heavy models are in FP16. Each has a small version, NAME-small, which runs at these dims.
HEAVY = {
    "llama-3.2-1b": [
        {"batch": 3, "sequence": 9, "past": 20},
        {"batch": 2, "sequence": 1, "past": 137},
        {"batch": 1, "sequence": 150, "past": 0},
    ],
    "flux-single-blocks": [
        {"batch": 2, "image": 25, "text": 7},
        {"batch": 1, "image": 144, "text": 16},
    ],
    "sd15-unet": [{"batch": 1, "height": 8, "width": 8}, {"batch": 2, "height": 16, "width": 24}],
}

RUN_SAVED = """
import json, sys
import numpy as np
import glassrt

engine = glassrt.load(sys.argv[1], target="cuda", rebuild=False)
for feed in sys.argv[2:]:
    np.savez(feed + ".out.npz", **engine.run(dict(np.load(feed))))
print(json.dumps([name for name in ("triton", "onnx", "torch") if name in sys.modules]))
"""


def profile(name):
    entry = zoo.manifest()[name]

    def shape(spec, sizes):
        return [
            d if isinstance(d, int) else sum(map(sizes.get, d.split("+"))) for d in spec["shape"]
        ]

    points = [entry["profile"][point] for point in ("min", "opt", "max")]
    return {spec["name"]: [shape(spec, sizes) for sizes in points] for spec in entry["inputs"]}


@functools.lru_cache(maxsize=1)
def model_and_answers(name, largest=False):
    proto = zoo.make(name)
    sizes = SIZES[name]
    if largest and name in CORE_MODELS and sizes[0]:  # each tuned variant gets its turn
        points = zoo.manifest()[name]["profile"]
        sizes = [*sizes, points["opt"], points["max"] | {"batch": 9}]
    feeds = [zoo.inputs(name, seed, **dims) for seed, dims in enumerate(sizes)]
    return proto, feeds, list(map(oracle(proto), feeds))


def tolerance(name, precision):
    return 3e-2 if (name, precision) == ("deformable-detr", "fp16") else TOLERANCE[precision]


@pytest.mark.parametrize(
    ("name", "precision"),
    [
        thorough(name, precision, unless=name in ON_THE_CPU_IN_CI[precision])
        for name in SIZES
        for precision in ("fp32", "fp16")
    ],
)
def test_matches_on_the_cpu(name, precision):
    proto, feeds, answers = model_and_answers(name)
    engine = glassrt.build(proto, precision, profile(name), target="cpu")
    for feed, expected in zip(feeds, answers):
        assert_matches(engine.run(feed), expected, tolerance(name, precision))


@pytest.mark.parametrize("ranged", [False, thorough(True)])
@pytest.mark.parametrize(
    ("name", "architecture"),
    [
        thorough(name, architecture, unless=architecture == "sm_90" or name == "bert-base")
        for name in CORE_MODELS
        for architecture in ("sm_86", "sm_90")
    ],
)
def test_builds_with_no_gpu_in_few_launches(name, ranged, architecture):
    shapes = profile(name)
    if not ranged:
        shapes = {key: usual for key, (_, usual, _) in shapes.items()}
    steps = glassrt.build(zoo.make(name), "fp16", shapes, architecture).describe()["steps"]
    assert len(steps) <= CORE_MODELS[name]
    assert {step["place"] for step in steps} == {"device"}


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("name", SIZES)
def test_saved_engine_matches_in_a_new_process(name, precision, tmp_path, record_property):
    proto, feeds, answers = model_and_answers(name, largest=True)
    level = int(name in CORE_MODELS)
    with glassrt.build(proto, precision, profile(name), "cuda", opt_level=level) as engine:
        engine.save(tmp_path / "model.engine")
        assert {step["place"] for step in engine.describe()["steps"]} == {"device"}
        with_graphs, without = engine.run(feeds[0]), engine.context(graphs=False).run(feeds[0])
        assert all(with_graphs[key].tobytes() == without[key].tobytes() for key in without)

    paths = [str(tmp_path / f"{number}.npz") for number in range(len(feeds))]
    for path, feed in zip(paths, feeds):
        np.savez(path, **feed)
    command = [sys.executable, "-c", RUN_SAVED, tmp_path / "model.engine", *paths]
    assert json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout) == []
    errors = [
        assert_matches(dict(np.load(f"{path}.out.npz")), expected, tolerance(name, precision))
        for path, expected in zip(paths, answers)
    ]
    record_property("largest_error", float(max(errors)))


def in_fp32(proto):
    """A copy of an FP16 model that rounds nothing to FP16."""
    wide = onnx.ModelProto()
    wide.CopyFrom(proto)
    half, single = onnx.TensorProto.FLOAT16, onnx.TensorProto.FLOAT
    for value in (*wide.graph.input, *wide.graph.output, *wide.graph.value_info):
        if value.type.tensor_type.elem_type == half:
            value.type.tensor_type.elem_type = single
    tensors = list(wide.graph.initializer)
    for attribute in (attribute for node in wide.graph.node for attribute in node.attribute):
        if attribute.HasField("t"):
            tensors.append(attribute.t)
        elif (attribute.name, attribute.i) == ("to", half):
            attribute.i = single
    for tensor in tensors:
        if tensor.data_type == half:
            values = onnx.numpy_helper.to_array(tensor).astype(np.float32)
            tensor.CopyFrom(onnx.numpy_helper.from_array(values, tensor.name))
    return wide


def converted(arrays, source, target):
    return {key: x.astype(target) if x.dtype == source else x for key, x in arrays.items()}


@functools.lru_cache(maxsize=1)
def small_model_and_answers(name):
    """The answers are computed in FP32, and then rounded to the model's FP16."""
    proto = zoo.make(f"{name}-small")
    feeds = [zoo.inputs(f"{name}-small", seed, **dims) for seed, dims in enumerate(HEAVY[name])]
    run = oracle(in_fp32(proto))
    answers = [run(converted(feed, np.float16, np.float32)) for feed in feeds]
    return proto, feeds, [converted(answer, np.float32, np.float16) for answer in answers]


@pytest.mark.parametrize("target", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", HEAVY)
def test_small_version_matches(name, target):
    proto, feeds, answers = small_model_and_answers(name)
    with glassrt.build(proto, "fp16", profile(f"{name}-small"), target, opt_level=0) as engine:
        for feed, expected in zip(feeds, answers):
            assert_matches(engine.run(feed), expected, TOLERANCE["fp16"])


@pytest.mark.parametrize("name", [thorough(name, unless=name != "sd15-unet") for name in HEAVY])
def test_small_version_matches_on_the_emulator(name):
    proto, (feed, *_), (expected, *_) = small_model_and_answers(name)
    shapes = {key: array.shape for key, array in feed.items()}
    engine = glassrt.build(proto, "fp16", shapes, "emulator", opt_level=0)
    assert_matches(engine.run(feed), expected, TOLERANCE["fp16"])


@pytest.mark.parametrize("name", HEAVY)
def test_small_version_has_the_operators_of_the_full_one(name):
    full, small = (zoo.skeleton(key).graph.node for key in (name, f"{name}-small"))
    assert {node.op_type for node in small} == {node.op_type for node in full}


def test_external_data_holds_the_same_weights(tmp_path, monkeypatch):
    monkeypatch.setattr(zoo, "_LARGEST_INLINE_MIB", 0)
    path = zoo.write("llama-3.2-1b-small", tmp_path, seed=3)
    assert path.stat().st_size < 1 << 20
    written, made = (
        {name: tensor.raw_data for name, tensor in zoo.tensors(model.graph)}
        for model in (onnx.load(path), zoo.make("llama-3.2-1b-small", seed=3))
    )
    assert written == made


@pytest.mark.gpu
@pytest.mark.parametrize("name", HEAVY)
def test_heavy_model_matches_pytorch(name, tmp_path, record_property):
    pytest.importorskip("torch")
    pytest.importorskip("transformers" if name == "llama-3.2-1b" else "diffusers")
    from zoo import reference

    feed = zoo.inputs(name)
    expected = converted(reference.answers(name, feed, "cuda"), np.float32, np.float16)
    shapes = {key: array.shape for key, array in feed.items()}
    with glassrt.build(zoo.write(name, tmp_path), "fp16", shapes, "cuda", opt_level=0) as engine:
        error = assert_matches(engine.run(feed), expected, TOLERANCE["fp16"])
    record_property("largest_error", float(error))
