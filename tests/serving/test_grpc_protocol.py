"""gRPC's messages. tritonclient's generated classes write and read the other side."""

import numpy as np
import pytest

from glassrt import InputError
from glassrt.serving.sequences import Step
from glassrt.serving.tensors import DATATYPES
from tests.serving.test_protocol import specs

triton = pytest.importorskip("tritonclient.grpc")
grpc_protocol = pytest.importorskip("glassrt.serving.frontend.grpc_protocol")
theirs = triton.service_pb2


def read(message, dtype="float32", names=("x",)):
    parsed = grpc_protocol.parse_infer(message.SerializeToString())
    return grpc_protocol.read_request(*parsed, specs(dtype, *names), specs(dtype, "y", "z"))


def request(datatype="FP32", raw=(), contents=None, **more):
    tensor = {"name": "x", "datatype": datatype, "shape": [1, 2], "contents": contents}
    return theirs.ModelInferRequest(inputs=[tensor], raw_input_contents=raw, **more)


def test_every_field_is_as_in_tritonclients_definition():
    def compare(ours, other):
        for field in ours.fields:
            twin = other.fields_by_name[field.name]
            assert (field.number, field.type) == (twin.number, twin.type), field.full_name
            if field.message_type:
                compare(field.message_type, twin.message_type)
            if field.enum_type:
                values = [{v.name: v.number for v in x.enum_type.values} for x in (field, twin)]
                assert values[0] == values[1]

    shared = [name for name in grpc_protocol.MESSAGES if hasattr(theirs, name)]
    assert len(shared) >= 9
    for name in shared:
        compare(grpc_protocol.MESSAGES[name].DESCRIPTOR, getattr(theirs, name).DESCRIPTOR)


@pytest.mark.parametrize("dtype", DATATYPES, ids=str)
def test_every_datatype_makes_the_round_trip(dtype):
    x = np.array([[0, 100]]).astype(dtype)
    asked = read(request(DATATYPES[dtype], [x.tobytes()], id="7", outputs=[{"name": "z"}]), dtype)
    np.testing.assert_array_equal(asked.inputs["x"], x, strict=True)
    written = grpc_protocol.write_response("m", asked, {"y": x, "z": x.T}).SerializeToString()
    response = theirs.ModelInferResponse.FromString(written)
    assert (response.id, response.model_name, len(response.outputs)) == ("7", "m", 1)
    np.testing.assert_array_equal(triton.InferResult(response).as_numpy("z"), x.T, strict=True)


@pytest.mark.parametrize(
    ("dtype", "field"),
    [
        ("?", "bool"),
        ("i1", "int"),
        ("u2", "uint"),
        ("i8", "int64"),
        ("u8", "uint64"),
        ("f8", "fp64"),
    ],
)
def test_typed_contents(dtype, field):
    x = np.array([[0, 5]]).astype(dtype)
    message = request(DATATYPES[x.dtype], contents={f"{field}_contents": x[0].tolist()})
    np.testing.assert_array_equal(read(message, dtype).inputs["x"], x, strict=True)


def test_large_inputs_are_not_copied():
    arrays = {name: np.arange(2.0 * rows).reshape(-1, 2) for name, rows in [("a", 9000), ("b", 1)]}
    message = theirs.ModelInferRequest(
        inputs=[{"name": n, "datatype": "FP64", "shape": x.shape} for n, x in arrays.items()],
        raw_input_contents=[x.tobytes() for x in arrays.values()],
    )
    unknown_field = bytes([15 << 3, 1])
    data = message.SerializeToString() + unknown_field + b"\x1a\x02id"
    got = grpc_protocol.read_request(*grpc_protocol.parse_infer(data), specs("f8", *arrays), [])
    assert got.id == "id"
    for name, x in arrays.items():
        np.testing.assert_array_equal(got.inputs[name], x)
        assert np.shares_memory(got.inputs[name], np.frombuffer(data, np.uint8))
    with pytest.raises(grpc_protocol.Refusal, match="not a valid message"):
        grpc_protocol.parse_infer(data[:-100])


def test_a_sequence_id_of_any_kind():
    for kind, name in [("int64", 3), ("uint64", (1 << 64) - 1), ("string", "a")]:
        given = {"sequence_id": {f"{kind}_param": name}, "sequence_end": {"bool_param": True}}
        assert read(request(raw=[bytes(8)], parameters=given)).step == Step(name, False, True)


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        (request(raw=[bytes(7)]), "has 7 bytes"),
        (request(raw=[bytes(8)] * 2), "1 inputs, but 2 raw"),
        (request(raw=[bytes(8)], contents={"fp32_contents": [1, 2]}), "has both"),
        (request(contents={"fp64_contents": [1, 2]}), "goes in fp32_contents"),
        (request(), "has 0 elements"),
        (request(raw=[bytes(8)], parameters={"sequence_id": {"int64_param": -1}}), "unsigned"),
        (
            request(
                raw=[bytes(8)],
                outputs=[{"name": "y", "parameters": {"classification": {"int64_param": 3}}}],
            ),
            "classification",
        ),
    ],
    ids=range(7),
)
def test_a_bad_request_is_named(message, cause):
    with pytest.raises(InputError, match=cause):
        read(message)
