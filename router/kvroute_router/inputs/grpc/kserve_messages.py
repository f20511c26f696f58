"""The message classes of kserve.proto, from the descriptors that protoc wrote.

A generated module would need protobuf 7, which Triton's client rules out.
"""

from importlib.resources import files
from types import SimpleNamespace

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory  # type: ignore[import-untyped]

_compiled = descriptor_pb2.FileDescriptorSet.FromString((files(__package__) / "kserve.binpb").read_bytes())
_classes = message_factory.GetMessages(_compiled.file, descriptor_pool.DescriptorPool())
messages = SimpleNamespace(**{each.DESCRIPTOR.name: each for each in _classes.values()})
