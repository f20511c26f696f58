"""Calls whose arguments stand between tags, as in `<parameter=day>Monday</parameter>`."""

import msgspec

from kvroute_router.text.tool_calls import CallParser, Functions
from kvroute_router.text.tool_calls.reader import Reader, Steps
from kvroute_router.text.tool_calls.values import to_json, typed, types_of


class TaggedFormat(msgspec.Struct, frozen=True, kw_only=True):
    """A format with tags. Each pair opens and closes a part, and is empty if the format lacks that part."""

    block: tuple[str, str]
    function: tuple[str, str] = ("", "")
    key: tuple[str, str]
    value: tuple[str, str]
    # A value stands on lines of its own, so one line break at each end of it is markup.
    value_has_own_lines: bool = False

    @property
    def markers(self) -> tuple[str, ...]:
        return tuple(filter(None, (*self.block, *self.function, *self.key, *self.value)))

    def new_parser(self, functions: Functions, *, parallel: bool) -> CallParser:
        return _TaggedParser(self, functions, parallel=parallel)


class _TaggedParser(Reader):
    """A string is passed on as it comes, since it may be a whole file. Other values wait for their end."""

    def __init__(self, tags: TaggedFormat, functions: Functions, *, parallel: bool) -> None:
        super().__init__(functions, parallel=parallel)
        self._tags = tags
        self._call_end = tags.function[1] or tags.block[1]

    def _read_reply(self) -> Steps[None]:
        """Read a whole reply as text with blocks of calls in it."""
        block, function_start = self._tags.block, self._tags.function[0]
        # Models sometimes leave the block out.
        while marker := (yield from self._text_until(tuple(filter(None, (block[0], function_start))))):
            if not function_start:
                yield from self._read_call(is_announced=True)
            elif marker == function_start or (yield from self._accept(function_start)):
                while (yield from self._read_call(is_announced=marker == block[0])):
                    if (yield from self._accept(block[1])):
                        self._held = ""
                        break
                    if not (yield from self._accept(function_start)):
                        break

    def _read_call(self, *, is_announced: bool) -> Steps[bool]:
        """Read one call, and return False if it turns out to be none."""
        tags, name = self._tags, (yield from self._name())
        after_name = (">",) if tags.function[0] else (tags.key[0], tags.block[1])
        if not name or not (is_announced or name in self._functions):
            return False
        if not (yield from self._comes_next(*after_name)):
            return False
        self._start_call(name, "{")
        separator = ""
        while True:
            _, marker = yield from self._collect((tags.key[0], self._call_end, tags.block[1]))
            if marker != tags.key[0]:
                break
            key, marker = yield from self._collect(tags.key[1:])
            if marker and (not tags.value[0] or (yield from self._collect(tags.value[:1]))[1]):
                key = key.strip().strip("\"'")
                self._add_arguments(f"{separator}{to_json(key)}: ")
                yield from self._read_value(types_of(self._functions.get(name, {}), key))
                separator = ", "
        if marker or not self._is_cut:
            self._add_arguments("}")
        return True

    def _read_value(self, types: set[str]) -> Steps[None]:
        """Read one argument's value and pass it on as JSON: a string as it comes, others when whole."""
        tags = self._tags
        ends = closings = [tags.value[1]]
        if tags.value_has_own_lines:
            while not self._unread and not self._ended:
                yield
            self._unread = self._unread.removeprefix("\n")
            closings = [tags.value[1], "\n" + tags.value[1]]
            # The next tag ends a value whose own closing tag was forgotten.
            ends = [*closings, "\n" + tags.key[0], "\n" + self._call_end]
        if types == {"string"}:
            self._add_arguments('"')
            marker = yield from self._until(ends, lambda text: self._add_arguments(to_json(text)[1:-1]))
            rest = '"'
        else:
            text, marker = yield from self._collect(ends)
            rest = to_json(typed(text, types))
        if marker or not self._is_cut:
            self._add_arguments(rest)
        if marker not in closings:
            self._unread = marker + self._unread
