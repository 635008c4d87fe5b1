"""Request and response bodies. tritonclient writes and reads the other side."""

import json

import numpy as np
import pytest

from glassrt import InputError
from glassrt.plan.signature import TensorSpec
from glassrt.serving.protocol import Body, read_request, write_response
from glassrt.serving.tensors import DATATYPES
from glassrt.symbolic import symbol

X = {"name": "x", "datatype": "FP32", "shape": [1, 2], "data": [1, 2.5]}


def specs(dtype, *names):
    return [TensorSpec(name, np.dtype(dtype), (symbol("n"), 2)) for name in names]


def read(request, tail=None, dtype="float32"):
    text = request if isinstance(request, bytes) else json.dumps(request).encode()
    body = Body(text) if tail is None else Body(text + tail, len(text))
    return read_request(body, specs(dtype, "x"), specs(dtype, "y", "z"))


@pytest.mark.parametrize("binary", [False, True])
@pytest.mark.parametrize("dtype", DATATYPES, ids=str)
def test_every_datatype_makes_the_round_trip(dtype, binary):
    http = pytest.importorskip("tritonclient.http")
    values = [[0, 1], [1, 0]] if dtype.kind == "b" else [[0.5, -3], [np.inf, 1024]]
    if dtype.kind in "iu":
        values = [[np.iinfo(dtype).min, 1], [2, np.iinfo(dtype).max]]
    x, name = np.array(values, dtype), DATATYPES[dtype]
    binary |= name == "BF16"  # the client's own limit
    given = http.InferInput("x", [2, 2], name).set_data_from_numpy(x, binary)
    wanted = [http.InferRequestedOutput("z", binary), http.InferRequestedOutput("y", True)]
    body = Body(*http.InferenceServerClient.generate_request_body([given], wanted, "7"))

    request = read_request(body, specs(dtype, "x"), specs(dtype, "y", "z"))
    np.testing.assert_array_equal(request.inputs["x"], x, strict=True)
    response = write_response("m", request, {"y": x.T, "z": x[::-1]})
    result = http.InferenceServerClient.parse_response_body(
        response.content, header_length=response.json_length
    )
    assert result.get_response()["id"] == "7"
    assert ("data" in result.get_output("z")) != binary
    np.testing.assert_array_equal(result.as_numpy("y"), x.T, strict=True)
    np.testing.assert_array_equal(result.as_numpy("z"), x[::-1], strict=True)


def test_nested_empty_and_raw_data():
    assert read({"inputs": [X | {"data": [[1, 2.5]]}]}).inputs["x"].tolist() == [[1, 2.5]]
    assert read({"inputs": [X | {"shape": [0, 2], "data": []}]}).inputs["x"].shape == (0, 2)
    raw = read(b"", np.arange(6, dtype="<f4").tobytes())
    assert raw.inputs["x"].tolist() == [[0, 1], [2, 3], [4, 5]]
    assert raw.outputs == {"y": True, "z": True}


def test_outputs_are_json_unless_asked_otherwise():
    assert read({"inputs": [X]}).outputs == {"y": False, "z": False}
    request = {"inputs": [X], "parameters": {"binary_data_output": True}}
    assert read(request).outputs == {"y": True, "z": True}
    outputs = [{"name": "z"}, {"name": "y", "parameters": {"binary_data": False}}]
    assert read(request | {"outputs": outputs}).outputs == {"z": True, "y": False}


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"name": "w"}, 'unknown input "w", missing input "x"'),
        ({"name": 3}, 'an object with a "name"'),
        ({"datatype": "FP64"}, 'datatype "FP64", but the model takes FP32'),
        ({"shape": [-1, 2]}, "lists its sizes"),
        ({"shape": [1.0, 2]}, "lists its sizes"),
        ({"shape": None}, "lists its sizes"),
        ({"shape": [1 << 40, 2]}, "has 2 elements, but shape"),
        ({"shape": [0, 1 << 62, 1 << 62], "data": []}, "too large"),
        ({"data": [1, "2"]}, 'holds "2"'),
        ({"data": [1, None]}, "holds null"),
        ({"data": [1, True]}, "holds true"),
        ({"data": [1, [2]]}, r"holds \[2\]"),
        ({"data": [[1], [2]]}, "nested data"),
        ({"data": [1, 1e39]}, "do not fit FP32"),
        ({"data": [1, 10**400]}, "do not fit FP32"),
        ({"data": "12"}, "must be a list"),
        ({"parameters": {"binary_data_size": 8}}, 'either "data" or'),
        ({"parameters": []}, "must be an object"),
        ({"parameters": {"shared_memory_region": "r"}}, "shared memory"),
    ],
)
def test_a_bad_input_is_named(change, cause):
    with pytest.raises(InputError, match=cause):
        read({"inputs": [X | change]})


@pytest.mark.parametrize(
    ("dtype", "data"), [("int8", 128), ("uint64", -1), ("int64", 1 << 63), ("bool", 2), ("i4", 1.5)]
)
def test_integers_are_never_rounded_or_wrapped(dtype, data):
    entry = X | {"datatype": DATATYPES[np.dtype(dtype)], "data": [0, data]}
    with pytest.raises(InputError, match=r"do not fit|holds 1\.5"):
        read({"inputs": [entry]}, dtype=dtype)


def sized(size):
    entry = {"name": "x", "datatype": "FP32", "shape": [1, 2]}
    return {"inputs": [entry | {"parameters": {"binary_data_size": size}}]}


@pytest.mark.parametrize(
    ("request_", "tail", "cause"),
    [
        (b"", None, "not valid JSON"),
        (b"\xff\xfe\xfd", None, "not valid JSON"),
        pytest.param(b"[" * 100_000, None, "not valid JSON", id="deep"),
        ([], None, "must be a JSON object"),
        ({}, None, '"inputs" must be a list'),
        ({"inputs": [X, X]}, None, "given twice"),
        ({"inputs": [X], "id": 4}, None, '"id" must be a string'),
        ({"inputs": [X], "outputs": [{"name": "w"}]}, None, 'unknown output "w"'),
        ({"inputs": [X], "parameters": {"binary_data_output": 1}}, None, "true or false"),
        (sized(8), bytes(7), "7 bytes are left"),
        (sized(-8), bytes(8), "binary_data_size"),
        (sized(4), bytes(4), "has 4 bytes, but FP32 of shape"),
        (sized(8), bytes(9), "1 bytes that belong to no input"),
        (b"", bytes(9), "has 9 bytes"),
    ],
)
def test_a_bad_request_is_named(request_, tail, cause):
    with pytest.raises(InputError, match=cause):
        read(request_, tail)


def test_a_json_length_beyond_the_body():
    with pytest.raises(InputError, match="is 9, but the body has 2 bytes"):
        read_request(Body(b"{}", 9), [], [])
