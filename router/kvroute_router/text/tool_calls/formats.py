"""The formats of tool calls, by the names that vLLM gives its parsers."""

from msgspec.structs import replace

from kvroute_router.text.tool_calls import CallFormat
from kvroute_router.text.tool_calls.json_calls import JsonFormat
from kvroute_router.text.tool_calls.literal_calls import LiteralFormat, read_gemma, read_python
from kvroute_router.text.tool_calls.tagged_calls import TaggedFormat

HERMES = JsonFormat(openings=("<tool_call>",), closing="</tool_call>")
_LLAMA = JsonFormat(openings=("<|python_tag|>",), bare_starts="{")
_QWEN_CODER = TaggedFormat(
    block=("<tool_call>", "</tool_call>"),
    function=("<function=", "</function>"),
    key=("<parameter=", ">"),
    value=("", "</parameter>"),
    value_has_own_lines=True,
)
_GLM = TaggedFormat(
    block=("<tool_call>", "</tool_call>"),
    key=("<arg_key>", "</arg_key>"),
    value=("<arg_value>", "</arg_value>"),
)
_PYTHONIC = LiteralFormat(block=("<|python_start|>", "<|python_end|>"), read=read_python, bare=True)

CALL_FORMATS: dict[str, CallFormat] = {
    **dict.fromkeys(("hermes", "qwen25", "qwen3_json", "granite4"), HERMES),
    **dict.fromkeys(("llama3_json", "llama4_json"), _LLAMA),
    "mistral": JsonFormat(openings=("[TOOL_CALLS]",), name_is="outside"),
    "granite": JsonFormat(openings=("<|tool_call|>", "<tool_call>")),
    "granite-20b-fc": JsonFormat(openings=("<function_call>",)),
    "phi4_mini_json": JsonFormat(openings=("functools[",)),
    "xlam": JsonFormat(openings=("<tool_call>", "[TOOL_CALLS]"), closing="</tool_call>", bare_starts="["),
    "apertus": JsonFormat(openings=("<|tools_prefix|>",), closing="<|tools_suffix|>", name_is="key"),
    **dict.fromkeys(("qwen3_coder", "qwen3_xml"), _QWEN_CODER),
    "seed_oss": replace(_QWEN_CODER, block=("<seed:tool_call>", "</seed:tool_call>")),
    **dict.fromkeys(("glm45", "glm47"), _GLM),
    "minimax_m2": TaggedFormat(
        block=("<minimax:tool_call>", "</minimax:tool_call>"),
        function=("<invoke name=", "</invoke>"),
        key=("<parameter name=", ">"),
        value=("", "</parameter>"),
    ),
    **dict.fromkeys(("pythonic", "llama4_pythonic"), _PYTHONIC),
    "olmo3": LiteralFormat(block=("<function_calls>", "</function_calls>"), read=read_python),
    "functiongemma": LiteralFormat(
        block=("<start_function_call>", "<end_function_call>"), read=read_gemma, quote="<escape>"
    ),
    "gemma4": LiteralFormat(block=("<|tool_call>", "<tool_call|>"), read=read_gemma, quote='<|"|>'),
}
# What a chat template writes only for this format. The first that fits wins.
_TEMPLATE_MARKS = {
    "[TOOL_CALLS]": "mistral",
    "<seed:tool_call>": "seed_oss",
    "<minimax:tool_call>": "minimax_m2",
    "<parameter=": "qwen3_coder",
    "<arg_key>": "glm45",
    "<start_function_call>": "functiongemma",
    "<|tool_call>": "gemma4",
    "<|tools_prefix|>": "apertus",
    "<tool_call>": "hermes",
    "<|tool_call|>": "granite",
    "<function_calls>": "olmo3",
    "ipython": "llama3_json",
}


def detect_format(template_source: str) -> CallFormat:
    """Return the format that a chat template writes, or Hermes if it has no known mark."""
    names = (name for mark, name in _TEMPLATE_MARKS.items() if mark in template_source)
    return CALL_FORMATS[next(names, "hermes")]
