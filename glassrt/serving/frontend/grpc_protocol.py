"""The infer call's gRPC messages. They are checked by the same code as HTTP's JSON."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from google.protobuf.message import DecodeError

from glassrt.plan.signature import TensorSpec
from glassrt.serving import protocol
from glassrt.serving.batching import Arrays
from glassrt.serving.frontend.grpc_messages import MESSAGES
from glassrt.serving.frontend.service import Refusal
from glassrt.serving.protocol import VERSION, InferRequest
from glassrt.serving.tensors import DATATYPES, quoted
from glassrt.support.errors import InputError

_LENGTH_DELIMITED = 2
_RAW_INPUT_TAG = 7 << 3 | _LENGTH_DELIMITED
_WORTH_SKIMMING = 1 << 15  # bytes
_MOST_SKIMMED = 256  # fields
_CONTENTS = {
    "BOOL": "bool",
    **{f"INT{bits}": "int" for bits in (8, 16, 32)},
    **{f"UINT{bits}": "uint" for bits in (8, 16, 32)},
    **{name: name.lower() for name in ("INT64", "UINT64", "FP32", "FP64")},
}


def parse(kind: str, data: bytes) -> Any:
    try:
        return MESSAGES[kind].FromString(data)
    except DecodeError as error:
        raise Refusal(400, f"the request is not a valid message: {error}") from None


def parse_infer(data: bytes) -> tuple[Any, list[memoryview]]:
    """The message and its raw inputs. Protobuf would copy those twice, so large ones skip it."""
    rest, raw = _skimmed(data) if len(data) >= _WORTH_SKIMMING else (data, [])
    message = parse("ModelInferRequest", rest)
    return message, raw + [memoryview(content) for content in message.raw_input_contents]


def sequence_of(message: Any) -> Any:
    return _parameters(message).get("sequence_id")


def read_request(
    message: Any,
    raw: Sequence[memoryview],
    inputs: Sequence[TensorSpec],
    outputs: Sequence[TensorSpec],
) -> InferRequest:
    if raw and len(raw) != len(message.inputs):
        raise InputError(f"there are {len(message.inputs)} inputs, but {len(raw)} raw contents")
    entries = []
    for tensor in message.inputs:
        entry = {"name": tensor.name, "datatype": tensor.datatype, "shape": tensor.shape[:]}
        entry["parameters"] = _parameters(tensor)
        if not raw:
            entry["data"] = _contents(tensor)
        elif tensor.HasField("contents") and tensor.contents.ListFields():
            raise InputError(f"input {quoted(tensor.name)} has both contents and raw contents")
        entries.append(entry)
    request = {
        "id": message.id,
        "parameters": _parameters(message),
        "inputs": entries,
        "outputs": [{"name": x.name, "parameters": _parameters(x)} for x in message.outputs],
    }
    return protocol.interpret(request, list(raw) or memoryview(b""), inputs, outputs)


def write_response(model: str, request: InferRequest, results: Arrays) -> Any:
    response = MESSAGES["ModelInferResponse"](
        model_name=model, model_version=VERSION, id=request.id
    )
    for name in request.outputs:
        array = results[name]
        response.outputs.add(name=name, datatype=DATATYPES[array.dtype], shape=array.shape)
        response.raw_output_contents.append(array.tobytes())
    return response


def _parameters(owner: Any) -> dict[str, Any]:
    given = owner.parameters
    return {key: value for key in given for _, value in given[key].ListFields()} if given else {}


def _contents(tensor: Any) -> list[Any]:
    own = _CONTENTS.get(tensor.datatype)
    field = f"{own}_contents" if own else "raw_input_contents"
    for given, _ in tensor.contents.ListFields():
        if given.name != field:
            what = f"input {quoted(tensor.name)} is {quoted(tensor.datatype)}"
            raise InputError(f"{what}, which goes in {field}, not in {given.name}")
    return getattr(tensor.contents, field)[:] if own else []


def _skimmed(data: bytes) -> tuple[bytes, list[memoryview]]:
    """Takes the raw inputs out, up to the first field that is not plainly well formed."""
    view, kept, raw, position = memoryview(data), [], [], 0
    for _ in range(_MOST_SKIMMED):
        if position == len(data) or data[position] & 0x87 != _LENGTH_DELIMITED:
            break
        digits = data[position + 1 : position + 6]  # of the length, seven bits in each
        count = next((n + 1 for n, byte in enumerate(digits) if byte < 0x80), 0)
        start = position + 1 + count
        end = start + sum((byte & 0x7F) << 7 * n for n, byte in enumerate(digits[:count]))
        if not count or end > len(data):
            break
        if data[position] == _RAW_INPUT_TAG:
            raw.append(view[start:end])
        else:
            kept.append(view[position:end])
        position = end
    return b"".join([*kept, view[position:]]), raw
