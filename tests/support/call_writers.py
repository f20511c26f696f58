"""Tool calls as each family of models writes them."""

import json


def as_json(name, arguments, key="arguments"):
    return json.dumps({"name": name, key: arguments})


def as_list(calls):
    return f"[{', '.join(as_json(*call) for call in calls)}]"


def as_python(name, arguments):
    return f"{name}({', '.join(f'{key}={value!r}' for key, value in arguments.items())})"


def as_gemma(value, quote):
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{as_gemma(each, quote)}" for key, each in value.items()) + "}"
    if isinstance(value, list):
        return f"[{','.join(as_gemma(each, quote) for each in value)}]"
    return quote + value + quote if isinstance(value, str) else json.dumps(value)


def each(write, separator="\n"):
    return lambda calls: separator.join(write(*call) for call in calls)


def tagged(call, argument):
    def plain(value):
        return json.dumps(value) if isinstance(value, dict | list) else str(value)

    return each(
        lambda name, given: call % (name, "".join(argument % (k, plain(v)) for k, v in given.items()))
    )


# As the families' chat templates write calls.
WRITERS = {
    "hermes": each(lambda *call: f"<tool_call>\n{as_json(*call)}\n</tool_call>"),
    "llama3_json": each(lambda *call: as_json(*call, key="parameters"), "; "),
    "mistral": lambda calls: f"[TOOL_CALLS] {as_list(calls)}",
    "granite": lambda calls: f"<|tool_call|>{as_list(calls)}",
    "granite-20b-fc": each(lambda *call: f"<function_call> {as_json(*call)}"),
    "phi4_mini_json": lambda calls: f"functools{as_list(calls)}",
    "xlam": as_list,
    "apertus": lambda calls: f"<|tools_prefix|>{json.dumps([dict([c]) for c in calls])}<|tools_suffix|>",
    "qwen3_coder": tagged(
        "<tool_call>\n<function=%s>\n%s</function>\n</tool_call>", "<parameter=%s>\n%s\n</parameter>\n"
    ),
    "seed_oss": tagged(
        "<seed:tool_call>\n<function=%s>\n%s</function>\n</seed:tool_call>",
        "<parameter=%s>\n%s\n</parameter>\n",
    ),
    "glm45": tagged("<tool_call>%s\n%s</tool_call>", "<arg_key>%s</arg_key>\n<arg_value>%s</arg_value>\n"),
    "glm47": tagged("<tool_call>%s%s</tool_call>", "<arg_key>%s</arg_key><arg_value>%s</arg_value>"),
    "minimax_m2": lambda calls: "<minimax:tool_call>\n{}\n</minimax:tool_call>".format(
        tagged('<invoke name="%s">\n%s</invoke>', '<parameter name="%s">%s</parameter>\n')(calls)
    ),
    "pythonic": lambda calls: f"[{each(as_python, ', ')(calls)}]",
    "llama4_pythonic": lambda calls: f"<|python_start|>[{each(as_python, ', ')(calls)}]<|python_end|>",
    "olmo3": lambda calls: f"<function_calls>{each(as_python)(calls)}</function_calls>",
    "functiongemma": each(
        lambda name, given: (
            f"<start_function_call>call:{name}{as_gemma(given, '<escape>')}<end_function_call>"
        ),
        "",
    ),
    "gemma4": each(
        lambda name, given: "<|tool_call>call:" + name + as_gemma(given, '<|"|>') + "<tool_call|>", ""
    ),
}
AWKWARD = ["3", "true", "null", "\n", " ", '"', "'", "\\", "é😀", "{a:", "}", "],", ")", "<", "</p", "<b>"]


def random_calls(rng):
    def text():
        return "".join(rng.choices(AWKWARD, k=rng.randrange(5)))

    values = {"s": text(), "i": rng.randint(-9, 99), "n": 2.5, "b": rng.random() < 0.5}
    values |= {"a": [text(), 1], "o": {"k": {"deep": [None, text()]}}}
    calls = [("f", dict(rng.sample(list(values.items()), rng.randrange(7)))) for _ in range(2)]
    return rng.sample([*calls, ("g", {})], rng.randint(1, 3))
