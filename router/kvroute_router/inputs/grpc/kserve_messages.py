"""The fields of KServe's v2 protocol, and of Triton's extensions to it, that the gRPC input uses.

They are built at import in a pool of their own, so they need no compiler and cannot clash with a client's.
"""

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory  # type: ignore[import-untyped]

SERVICE = "inference.GRPCInferenceService"
# Values of the model configuration's DataType.
CONFIG_TYPES = {"BOOL": 1, "BYTES": 13}

# By message, each field's type under its number and name. A type in brackets is repeated.
_MESSAGES = {
    "Empty": {},
    "Answer": {(1, "yes"): "bool"},
    "ServerMetadata": {(1, "name"): "string", (2, "version"): "string", (3, "extensions"): "[string]"},
    "ModelName": {(1, "name"): "string", (2, "version"): "string"},
    "Value": {
        (1, "bool_param"): "bool",
        (2, "int64_param"): "int64",
        (3, "string_param"): "string",
        (4, "double_param"): "double",
        (5, "uint64_param"): "uint64",
    },
    # On the wire a map is a list of these.
    "Parameter": {(1, "key"): "string", (2, "value"): "Value"},
    "Contents": {(1, "bool_contents"): "[bool]", (8, "bytes_contents"): "[bytes]"},
    "Tensor": {
        (1, "name"): "string",
        (2, "datatype"): "string",
        (3, "shape"): "[int64]",
        (5, "contents"): "Contents",
    },
    "WantedOutput": {(1, "name"): "string"},
    "ModelMetadata": {
        (1, "name"): "string",
        (2, "versions"): "[string]",
        (3, "platform"): "string",
        (4, "inputs"): "[Tensor]",
        (5, "outputs"): "[Tensor]",
    },
    "InferRequest": {
        (1, "model_name"): "string",
        (2, "model_version"): "string",
        (3, "id"): "string",
        (4, "parameters"): "[Parameter]",
        (5, "inputs"): "[Tensor]",
        (6, "outputs"): "[WantedOutput]",
        (7, "raw_input_contents"): "[bytes]",
    },
    "InferResponse": {
        (1, "model_name"): "string",
        (2, "model_version"): "string",
        (3, "id"): "string",
        (4, "parameters"): "[Parameter]",
        (5, "outputs"): "[Tensor]",
        (6, "raw_output_contents"): "[bytes]",
    },
    "StreamResponse": {(2, "infer_response"): "InferResponse"},
    "ConfigInput": {
        (1, "name"): "string",
        (2, "data_type"): "int32",
        (4, "dims"): "[int64]",
        (8, "optional"): "bool",
    },
    "ConfigOutput": {(1, "name"): "string", (2, "data_type"): "int32", (3, "dims"): "[int64]"},
    "Config": {
        (1, "name"): "string",
        (2, "platform"): "string",
        (5, "input"): "[ConfigInput]",
        (6, "output"): "[ConfigOutput]",
    },
    "ModelConfig": {(1, "config"): "Config"},
}


def _build() -> dict[str, Any]:
    kinds = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="kserve.proto", syntax="proto3")
    for message_name, fields in _MESSAGES.items():
        message = file.message_type.add(name=message_name)
        for (number, name), written in fields.items():
            kind = written.strip("[]")
            label = kinds.LABEL_OPTIONAL if kind == written else kinds.LABEL_REPEATED
            field = message.field.add(name=name, number=number, label=label)
            if kind in _MESSAGES:
                field.type, field.type_name = kinds.TYPE_MESSAGE, f".{kind}"
            else:
                field.type = kinds.Type.Value(f"TYPE_{kind.upper()}")
        if message_name == "Value":
            # As one choice, so that a zero or a false is told from nothing.
            message.oneof_decl.add(name="choice")
            for field in message.field:
                field.oneof_index = 0
    classes: dict[str, Any] = message_factory.GetMessages([file], descriptor_pool.DescriptorPool())
    return classes


MESSAGES = _build()
