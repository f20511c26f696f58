"""The bus's messages, found by tag, and described in plain values that a JSON file can hold."""

import importlib
import pkgutil

import msgspec
from msgspec import inspect

import kvroute_protocols
from kvroute_protocols.messages import Message


def message_types():
    for module in pkgutil.walk_packages(kvroute_protocols.__path__, "kvroute_protocols."):
        importlib.import_module(module.name)
    importlib.import_module("kvroute_router.router")
    return {each.__struct_config__.tag: each for each in Message.__subclasses__()}


def by_name(value):
    """Every field under its name, defaults too: bytes alone would not show two numbers changing places."""
    if isinstance(value, msgspec.Struct):
        fields = by_name(msgspec.structs.asdict(value))
        return fields if (tag := value.__struct_config__.tag) is None else {"tag": tag} | fields
    if isinstance(value, dict):
        return {str(key): by_name(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [by_name(each) for each in value]
    return value.hex() if isinstance(value, bytes) else value


def closed_sets():
    """By field, the only values that it takes. A reader refuses a whole message for any other."""
    found = {}
    for tag, message_type in message_types().items():
        for path, value in _choices(tag, inspect.type_info(message_type)):
            found.setdefault(path, set()).add(value)
    return {path: sorted(values) for path, values in sorted(found.items())}


def _choices(path, kind):
    if isinstance(kind, inspect.LiteralType):
        yield from ((path, value) for value in kind.values)
    elif isinstance(kind, inspect.EnumType):
        yield from ((path, member.value) for member in kind.cls)
    elif isinstance(kind, inspect.StructType):
        if kind.tag is not None:
            yield f"{path}.tag", kind.tag
        for field in kind.fields:
            yield from _choices(f"{path}.{field.encode_name}", field.type)
    elif isinstance(kind, inspect.UnionType):
        for each in kind.types:
            yield from _choices(path, each)
    elif inner := next(
        (getattr(kind, n) for n in ("type", "item_type", "value_type") if hasattr(kind, n)), None
    ):
        yield from _choices(path, inner)
