"""The bodies of the Open Inference Protocol's infer call, with the binary tensor extension."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np

from glassrt.plan.signature import TensorSpec, check_names
from glassrt.serving import tensors
from glassrt.serving.sequences import Step
from glassrt.serving.tensors import DATATYPES, quoted
from glassrt.support.errors import InputError

JSON_LENGTH_HEADER = "Inference-Header-Content-Length"
VERSION = "1"  # each model's only one
# Extensions that change what a tensor means, so that ignoring them would give a wrong answer.
_UNSUPPORTED = {"shared_memory_region": "shared memory", "classification": "classification"}
_LONGEST_SEQUENCE_ID = 128


@dataclass(frozen=True)
class Body:
    content: bytes | memoryview
    json_length: int | None = None  # if tensors follow the JSON


@dataclass(frozen=True)
class InferRequest:
    inputs: dict[str, np.ndarray]
    outputs: dict[str, bool]  # those asked for, and whether as bytes
    id: str | None = None
    step: Step | None = None


def tensor_metadata(spec: TensorSpec) -> dict[str, Any]:
    shape = [dim if isinstance(dim, int) else -1 for dim in spec.shape]
    return {"name": spec.name, "datatype": DATATYPES[spec.dtype], "shape": shape}


def read_request(
    body: Body, inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec]
) -> InferRequest:
    """Raises InputError. Shapes are left for the engine to judge."""
    if body.json_length == 0:
        return InferRequest(_raw_input(body.content, inputs), {s.name: True for s in outputs})
    end = len(body.content) if body.json_length is None else body.json_length
    if end > len(body.content):
        raise InputError(
            f"{JSON_LENGTH_HEADER} is {end}, but the body has {len(body.content)} bytes"
        )
    content = memoryview(body.content)
    return interpret(_decoded(content[:end]), content[end:], inputs, outputs)


def interpret(
    request: Any,
    raw: memoryview | list[memoryview],
    inputs: Sequence[TensorSpec],
    outputs: Sequence[TensorSpec],
) -> InferRequest:
    """`raw` is the bytes that follow the JSON, or else those of each input."""
    if not isinstance(request, dict):
        raise InputError(f"the request must be a JSON object, not {quoted(request)}")
    if not isinstance(request.get("id"), str | None):
        raise InputError(f'"id" must be a string, not {quoted(request["id"])}')
    parameters = _parameters(request, "the request")
    step = _step(parameters)
    if step and step.end and not step.start and request.get("inputs") == [] and inputs:
        return InferRequest({}, {}, request.get("id"), step)  # it only ends its sequence
    arrays = _read_inputs(request, raw, inputs)
    binary = _flag(parameters, "binary_data_output", False)
    return InferRequest(arrays, _wanted_outputs(request, binary, outputs), request.get("id"), step)


def write_response(model: str, request: InferRequest, results: Mapping[str, np.ndarray]) -> Body:
    entries, pieces, plain = [], [], (request.id or "").isascii()
    for name, binary in request.outputs.items():
        array = results[name]
        entry: dict[str, Any] = {"name": name, "datatype": DATATYPES[array.dtype]}
        entry["shape"] = list(array.shape)
        if binary:
            pieces.append(array.tobytes())
            entry["parameters"] = {"binary_data_size": array.nbytes}
        else:
            entry["data"] = tensors.to_json(array)
            plain = plain and bool(np.isfinite(array).all())
        entries.append(entry)
    response = {"model_name": model, "model_version": VERSION, "outputs": entries}
    if request.id is not None:
        response["id"] = request.id
    text = _encoded(response, plain)
    return Body(b"".join([text, *pieces]), len(text) if pieces else None)


def _decoded(text: memoryview) -> Any:
    try:
        try:
            return msgspec.json.decode(text)
        except ValueError:  # the slower parser also takes NaN, Infinity and a byte order mark
            return json.loads(bytes(text))
    except (ValueError, RecursionError) as error:
        raise InputError(f"the request is not valid JSON: {error}") from None


def _encoded(response: dict[str, Any], plain: bool) -> bytes:
    """The quicker encoder would write null for a NaN, and refuses lone surrogates."""
    if plain:
        return msgspec.json.encode(response)
    return json.dumps(response, separators=(",", ":")).encode()


def _step(parameters: dict[str, Any]) -> Step | None:
    name = parameters.get("sequence_id")
    if name in (None, 0, ""):
        return None
    is_text = isinstance(name, str) and len(name) <= _LONGEST_SEQUENCE_ID and name.isprintable()
    if not (is_text or (type(name) is int and 0 < name < 1 << 64)):
        raise InputError(
            '"sequence_id" must be an unsigned 64-bit integer, or a string of at most '
            f"{_LONGEST_SEQUENCE_ID} printable characters, not {quoted(name)}"
        )
    start, end = (_flag(parameters, key, False) for key in ("sequence_start", "sequence_end"))
    return Step(name, start, end)


def _read_inputs(
    request: dict[str, Any], raw: memoryview | list[memoryview], specs: Sequence[TensorSpec]
) -> dict[str, np.ndarray]:
    entries = _by_name(request.get("inputs"), "input")
    check_names(specs, entries, "input")
    types, arrays = {spec.name: spec.dtype for spec in specs}, {}
    rest = memoryview(b"") if isinstance(raw, list) else raw
    for position, (name, entry) in enumerate(entries.items()):
        what, dtype = f'input "{name}"', types[name]
        if entry.get("datatype") != DATATYPES[dtype]:
            given = quoted(entry.get("datatype"))
            raise InputError(f"{what} has datatype {given}, but the model takes {DATATYPES[dtype]}")
        shape = tensors.read_shape(entry.get("shape"), what)
        size = _parameters(entry, what).get("binary_data_size")
        if isinstance(raw, list):
            arrays[name] = tensors.from_bytes(raw[position], dtype, shape, what)
        elif (size is None) == ("data" not in entry):
            raise InputError(f'{what} needs either "data" or a "binary_data_size" parameter')
        elif size is None:
            arrays[name] = tensors.from_json(entry["data"], dtype, shape, what)
        elif type(size) is int and 0 <= size <= len(rest):
            arrays[name], rest = tensors.from_bytes(rest[:size], dtype, shape, what), rest[size:]
        else:
            raise InputError(
                f'{what} has a "binary_data_size" of {quoted(size)}, but {len(rest)} bytes are '
                f"left after the JSON, whose length {JSON_LENGTH_HEADER} gives"
            )
    if len(rest):
        raise InputError(f"the body ends with {len(rest)} bytes that belong to no input")
    return arrays


def _raw_input(content: bytes | memoryview, specs: Sequence[TensorSpec]) -> dict[str, np.ndarray]:
    """A body with no JSON at all is the model's only input."""
    if len(specs) != 1 or tensor_metadata(specs[0])["shape"].count(-1) > 1:
        raise InputError(
            f"with {JSON_LENGTH_HEADER}: 0, the model must have one input, "
            "with at most one dynamic dim"
        )
    spec, dims = specs[0], tensor_metadata(specs[0])["shape"]
    count = len(content) // (abs(math.prod(dims)) * spec.dtype.itemsize or 1)
    shape = tuple(count if dim == -1 else dim for dim in dims)
    what = f'input "{spec.name}"'
    return {spec.name: tensors.from_bytes(memoryview(content), spec.dtype, shape, what)}


def _wanted_outputs(
    request: dict[str, Any], binary: bool, specs: Sequence[TensorSpec]
) -> dict[str, bool]:
    names = [spec.name for spec in specs]
    if request.get("outputs") in (None, []):
        return dict.fromkeys(names, binary)
    wanted = {}
    for name, entry in _by_name(request["outputs"], "output").items():
        if name not in names:
            raise InputError(f"unknown output {quoted(name)}; the model's outputs are {names}")
        wanted[name] = _flag(_parameters(entry, f'output "{name}"'), "binary_data", binary)
    return wanted


def _by_name(entries: Any, kind: str) -> dict[str, dict[str, Any]]:
    if not isinstance(entries, list):
        raise InputError(f'"{kind}s" must be a list, not {quoted(entries)}')
    found: dict[str, dict[str, Any]] = {}
    for entry in entries:
        if not isinstance(entry, dict) or not isinstance(entry.get("name"), str):
            raise InputError(f'each {kind} must be an object with a "name", not {quoted(entry)}')
        if found.setdefault(entry["name"], entry) is not entry:
            raise InputError(f"{kind} {quoted(entry['name'])} is given twice")
    return found


def _parameters(entry: dict[str, Any], what: str) -> dict[str, Any]:
    parameters = {} if entry.get("parameters") is None else entry["parameters"]
    if not isinstance(parameters, dict):
        raise InputError(f'the "parameters" of {what} must be an object, not {quoted(parameters)}')
    for key, extension in _UNSUPPORTED.items():
        if parameters.get(key):
            raise InputError(f"{what} asks for {extension}, which this server does not have")
    return parameters


def _flag(parameters: dict[str, Any], key: str, default: bool) -> bool:
    value = parameters.get(key, default)
    if not isinstance(value, bool):
        raise InputError(f'"{key}" must be true or false, not {quoted(value)}')
    return value
