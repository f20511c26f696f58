"""Makes flags and environment variables from settings structs. A flag overrides its variable."""

import argparse
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, TypeVar

import msgspec
from msgspec import inspect

from kvroute_protocols.errors import UserError

S = TypeVar("S", bound=msgspec.Struct)

# Larger numbers lose digits as floats, and soon overflow the columns and messages that they go into.
_NUMBER_LIMIT = 2**53
# What Kubernetes puts into NAME_PORT in every Pod, for each Service NAME of the namespace.
_SERVICE_LINK = re.compile(r"(tcp|udp|sctp)://\S+:[0-9]+")
_TRUTH = dict.fromkeys(("true", "1", "yes", "on"), True) | dict.fromkeys(("false", "0", "no", "off"), False)


class Option:
    """One field of a settings struct, with its flags, its variables and the values that it accepts."""

    def __init__(self, field: msgspec.structs.FieldInfo, group: type[msgspec.Struct]) -> None:
        self.name = field.name
        self.group = group
        words = re.findall("[A-Z][a-z]*", group.__name__.removesuffix("Settings"))
        self.section = " ".join(words).lower() or "general"
        self.annotation = field.type
        self.required = field.required
        self.default = (
            field.default if field.default_factory is msgspec.NODEFAULT else field.default_factory()
        )
        self.optional = False
        self.description = ""
        extra: dict[str, Any] = {}
        kind = inspect.type_info(field.type)
        while isinstance(kind, inspect.Metadata | inspect.UnionType):
            if isinstance(kind, inspect.Metadata):
                self.description = (kind.extra_json_schema or {}).get("description", "")
                extra, kind = kind.extra or {}, kind.type
            else:
                self.optional = kind.includes_none
                kind = next(each for each in kind.types if not isinstance(each, inspect.NoneType))
        self.repeatable = isinstance(kind, inspect.CollectionType)
        self.kind = kind.item_type if isinstance(kind, inspect.CollectionType) else kind
        self.flags: list[str] = (extra.get("flag") or f"--{field.name.replace('_', '-')}").split()
        self.positional = not self.flags[0].startswith("-")
        spelled = [flag for flag in self.flags if self.positional or flag.startswith("--")]
        self.variables = [f"KVROUTE_{flag.lstrip('-').replace('-', '_').upper()}" for flag in spelled]
        self.other_variable: str | None = extra.get("variable")
        self.variables += [self.other_variable] if self.other_variable else []

    @property
    def accepts(self) -> str:
        """The values that it accepts, in words."""
        kind = self.kind
        if isinstance(kind, inspect.LiteralType):
            return "one of " + ", ".join(map(str, kind.values))
        if isinstance(kind, inspect.BoolType):
            return "true or false"
        if isinstance(kind, inspect.IntType | inspect.FloatType):
            bounds = zip(
                ("at least", "above", "at most", "below"), (kind.ge, kind.gt, kind.le, kind.lt), strict=True
            )
            limits = " and ".join(f"{words} {bound:.16g}" for words, bound in bounds if bound is not None)
            noun = "a whole number" if isinstance(kind, inspect.IntType) else "a number"
            return f"{noun}, {limits}" if limits else noun
        if isinstance(kind, inspect.StrType) and kind.pattern:
            return "text like " + kind.pattern.removeprefix(r"\A").removesuffix(r"\Z")
        if isinstance(kind, inspect.StrType) and (kind.min_length or kind.max_length):
            return (
                f"text of 1 to {kind.max_length} characters" if kind.max_length else "text that is not empty"
            )
        return "text"

    @property
    def shown_default(self) -> str:
        if self.required or self.default in (None, "", (), []):
            return ""
        if isinstance(self.default, bool):
            return "on" if self.default else "off"
        return ",".join(map(str, self.default)) if self.repeatable else str(self.default)

    def check(self, value: Any, source: str, *, from_text: bool = False) -> Any:
        """Return the value in the field's type, or raise a ValueError that names `source` and the range."""
        message = f"{source} must be {self.accepts}, not {value!r}."
        try:
            checked = msgspec.convert(value, self.annotation, strict=not from_text)
        except (msgspec.ValidationError, UnicodeError):
            raise ValueError(message) from None
        for each in checked if self.repeatable and checked else [checked]:
            if isinstance(each, int | float) and not abs(each) < _NUMBER_LIMIT:
                raise ValueError(f"{message} No setting may reach 2^53.")
        return checked

    def parse(self, given: str | bool | list[str], source: str) -> Any:
        """Convert and check the text of a flag or a variable, which `source` names."""
        value: Any = given
        if isinstance(given, list):
            value = [self._read(part.strip()) for text in given for part in text.split(",") if part.strip()]
        elif isinstance(given, str) and not isinstance(self.kind, inspect.StrType):
            text = given.strip()
            value = None if self.optional and text.lower() == "none" else self._read(text)
        return self.check(value, source, from_text=True)

    def _read(self, text: str) -> Any:
        if isinstance(self.kind, inspect.BoolType):
            return _TRUTH.get(text.lower(), text)
        if isinstance(self.kind, inspect.FloatType):
            # Python reads ".5", which JSON's rules do not.
            with suppress(ValueError):
                return float(text)
        return text


def options_of(settings_type: type[msgspec.Struct]) -> Iterator[Option]:
    """Yield a struct's options and those of the structs in it. Two fields may share a flag."""
    for field in msgspec.structs.fields(settings_type):
        if _is_group(field.type):
            yield from options_of(field.type)
        else:
            yield Option(field, settings_type)


def distinct_options(settings_type: type[msgspec.Struct]) -> list[Option]:
    """Return one option for each flag. Of the options that share a flag, that is the first."""
    firsts: dict[str, Option] = {}
    for option in options_of(settings_type):
        firsts.setdefault(option.flags[0], option)
    return list(firsts.values())


class _Refuse(argparse.Action):
    """Handles a flag that is not supported, by saying what to do instead."""

    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        parser.error(f"{self.option_strings[0]} is not supported: {self.const}")


def add_flags(parser: argparse.ArgumentParser, settings_type: type[msgspec.Struct]) -> None:
    """Add a struct's flags. Its `REFUSED` maps flags that we do not support to what to do instead."""
    for flag, remedy in getattr(settings_type, "REFUSED", {}).items():
        parser.add_argument(flag, action=_Refuse, nargs="?", const=remedy, help=argparse.SUPPRESS)
    sections: dict[str, Any] = {}
    for option in distinct_options(settings_type):
        text = option.description
        if isinstance(option.kind, inspect.LiteralType):
            text += f" {option.accepts[0].upper()}{option.accepts[1:]}."
        text += f" Default: {option.shown_default}." if option.shown_default else ""
        shared: dict[str, Any] = {"help": text.replace("%", "%%"), "default": None}
        if option.positional:
            parser.add_argument(option.flags[0], nargs="*" if option.repeatable else "?", **shared)
            continue
        if isinstance(option.kind, inspect.BoolType):
            shared["action"] = argparse.BooleanOptionalAction
        else:
            numeric = isinstance(option.kind, inspect.IntType | inspect.FloatType)
            shared |= {
                "action": "append" if option.repeatable else "store",
                "metavar": "N" if numeric else "VALUE",
            }
        if option.section not in sections:
            sections[option.section] = parser.add_argument_group(option.section)
        sections[option.section].add_argument(*option.flags, dest=option.flags[0], **shared)


def read_settings(settings_type: type[S], flags: Mapping[str, Any], environment: Mapping[str, str]) -> S:
    """Build a settings struct from parsed flags and the environment."""
    values = {}
    try:
        for field in msgspec.structs.fields(settings_type):
            if _is_group(field.type):
                values[field.name] = read_settings(field.type, flags, environment)
                continue
            option = Option(field, settings_type)
            variable = next((name for name in option.variables if _is_set(name, environment)), None)
            if flags.get(option.flags[0]) not in (None, []):
                values[field.name] = option.parse(flags[option.flags[0]], option.flags[0])
            elif variable is not None:
                text = environment[variable]
                values[field.name] = option.parse([text] if option.repeatable else text, variable)
            elif option.required:
                raise ValueError(f"{option.flags[0]} is missing. {option.description}")
        return settings_type(**values)
    except ValueError as error:
        raise UserError(str(error)) from error


def build_settings(settings_type: type[S], values: Mapping[str, Any]) -> S:
    """Build a settings struct from checked values by field name, ignoring the names that it lacks."""
    given = {}
    for field in msgspec.structs.fields(settings_type):
        if _is_group(field.type):
            given[field.name] = build_settings(field.type, values)
        elif field.name in values:
            given[field.name] = values[field.name]
    return settings_type(**given)


def _is_set(variable: str, environment: Mapping[str, str]) -> bool:
    """Return whether a variable is a setting. An empty one and a Kubernetes service link are not."""
    text = environment.get(variable, "")
    return bool(text) and not (variable.endswith("_PORT") and _SERVICE_LINK.fullmatch(text))


def _is_group(annotation: Any) -> bool:
    return isinstance(annotation, type) and issubclass(annotation, msgspec.Struct)
