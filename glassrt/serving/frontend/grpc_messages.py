"""The Open Inference Protocol's gRPC messages, with the fields that this server uses.

They are made at import, in a pool of their own. So they fit any release of protobuf, and do not
clash with the messages of the same names that tritonclient registers.
"""

from __future__ import annotations

import re
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

SERVICE = "inference.GRPCInferenceService"

# A field is `number name type`. `[]` repeats it, `{}` maps strings to it, and `?` puts it in the
# message's oneof.
_MODEL = "1 name string, 2 version string"
_TENSOR = "1 name string, 2 datatype string, 3 shape int64[]"
_CALL = "1 model_name string, 2 model_version string, 3 id string, 4 parameters Parameter{}"
_FIELDS = {
    "Empty": "",
    "ServerLiveResponse": "1 live bool",
    "ReadyResponse": "1 ready bool",
    "ServerMetadataResponse": f"{_MODEL}, 3 extensions string[]",
    "ModelRequest": _MODEL,
    "TensorMetadata": _TENSOR,
    "ModelMetadataResponse": "1 name string, 2 versions string[], 3 platform string, "
    "4 inputs TensorMetadata[], 5 outputs TensorMetadata[]",
    "Parameter": "1 bool_param bool?, 2 int64_param int64?, 3 string_param string?, "
    "4 double_param double?, 5 uint64_param uint64?",
    "Contents": "1 bool_contents bool[], 2 int_contents int32[], 3 int64_contents int64[], "
    "4 uint_contents uint32[], 5 uint64_contents uint64[], 6 fp32_contents float[], "
    "7 fp64_contents double[], 8 bytes_contents bytes[]",
    "Tensor": f"{_TENSOR}, 4 parameters Parameter{{}}, 5 contents Contents",
    "RequestedOutput": "1 name string, 2 parameters Parameter{}",
    "ModelInferRequest": f"{_CALL}, 5 inputs Tensor[], 6 outputs RequestedOutput[], "
    "7 raw_input_contents bytes[]",
    "ModelInferResponse": f"{_CALL}, 5 outputs Tensor[], 6 raw_output_contents bytes[]",
    # The rest are Triton Inference Server's extensions.
    "ModelStreamInferResponse": "1 error_message string, 2 infer_response ModelInferResponse",
    "ModelInput": "1 name string, 2 data_type DataType, 4 dims int64[]",
    "ModelOutput": "1 name string, 2 data_type DataType, 3 dims int64[]",
    "ModelParameter": "1 string_value string",
    "SequenceBatching": "1 max_sequence_idle_microseconds uint64",
    "ModelConfig": "1 name string, 2 platform string, 4 max_batch_size int32, "
    "5 input ModelInput[], 6 output ModelOutput[], 11 dynamic_batching Empty, "
    "13 sequence_batching SequenceBatching, 14 parameters ModelParameter{}",
    "ModelConfigResponse": "1 config ModelConfig",
    "RepositoryIndexRequest": "2 ready bool",
    "ModelIndex": f"{_MODEL}, 3 state string",
    "RepositoryIndexResponse": "1 models ModelIndex[]",
}
_DATA_TYPES = "INVALID BOOL UINT8 UINT16 UINT32 UINT64 INT8 INT16 INT32 INT64 FP16 FP32 FP64 STRING"


def _add_field(message: Any, number: int, name: str, kind: str, mark: str = "") -> None:
    field = message.field.add(name=name, number=number)
    field.label = field.LABEL_REPEATED if mark in ("[]", "{}") else field.LABEL_OPTIONAL
    if mark == "{}":
        entry = message.nested_type.add(name=f"{name.title()}Entry", options={"map_entry": True})
        _add_field(entry, 1, "key", "string")
        _add_field(entry, 2, "value", kind)
        kind = f"{message.name}.{entry.name}"
    elif mark == "?":
        field.oneof_index = 0
        if not message.oneof_decl:
            message.oneof_decl.add(name="choice")
    if kind.islower():
        field.type = getattr(field, f"TYPE_{kind.upper()}")
    else:
        field.type = field.TYPE_ENUM if kind == "DataType" else field.TYPE_MESSAGE
        field.type_name = f".inference.{kind}"


def _classes() -> dict[str, Any]:
    file = descriptor_pb2.FileDescriptorProto(name="oip", package="inference", syntax="proto3")
    types = file.enum_type.add(name="DataType")
    for value, name in enumerate([*_DATA_TYPES.split(), "BF16"]):
        types.value.add(name=f"TYPE_{name}", number=value)
    for name, fields in _FIELDS.items():
        message = file.message_type.add(name=name)
        for number, *rest in re.findall(r"(\d+) (\w+) (\w+)([^,]*)", fields):
            _add_field(message, int(number), *rest)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    described = {name: pool.FindMessageTypeByName(f"inference.{name}") for name in _FIELDS}
    return {name: message_factory.GetMessageClass(one) for name, one in described.items()}


MESSAGES = _classes()
