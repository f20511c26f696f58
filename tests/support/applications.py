"""Seeded applications whose prompts waste prefill or do not, each also as it is once it has been mended.

for prompt in Application("timestamp", seed).prompts(mended=False):
    body = prompt.on("/v1/messages")
"""

import json
import random
from dataclasses import dataclass

PATHS = ("/v1/chat/completions", "/v1/messages", "/v1/responses", "/v1/completions")
WASTEFUL = ("timestamp", "request_id", "shuffled_tools", "sliding_window", "pruned_results")
RARER = (
    "value_last",
    "coarse_clock",
    "value_in_question",
    "shuffled_rules",
    "value_in_tool",
    "shuffled_keys",
)
HEALTHY = ("chats", "all_new", "retrieval", "agent")

_WORDS = (
    "the of and to in is for with cache block router worker request prefix token stream answer customer "
    'policy never always "quoted" refund order naïve 数据 path/to/file.py (x, y): 1024 error: = [] line.\n'
)


def prose(rng, num_bytes):
    return (
        " ".join(rng.choices(_WORDS.split(" "), k=max(2, num_bytes // 6))).strip()
        + f" {rng.getrandbits(24):x}."
    )


def noise(rng, num_bytes):
    """It has far more tokens to a byte than prose has."""
    return " ".join(f"{rng.getrandbits(28):07x}" for _ in range(max(1, num_bytes // 8)))


def tool(rng, name):
    fields = {
        f"{name}_{n}": {"type": "string", "description": prose(rng, 40)} for n in range(rng.randint(2, 3))
    }
    return name, prose(rng, rng.randint(60, 250)), {"type": "object", "properties": fields}


@dataclass
class Prompt:
    """`turns` are the user's and the model's texts. A tool is a name, a description and a schema."""

    system: str
    tools: list
    turns: list

    def on(self, path):
        roles = ("user", "assistant")
        turns = [{"role": roles[n % 2], "content": text} for n, text in enumerate(self.turns)]
        functions = [{"name": n, "description": d, "parameters": p} for n, d, p in self.tools]
        if path == "/v1/completions":
            lines = [
                self.system,
                *map(json.dumps, functions),
                *(f"{t['role']}: {t['content']}" for t in turns),
            ]
            return {"prompt": "\n".join([*lines, "assistant:"]), "max_tokens": 1}
        if path == "/v1/messages":
            tools = [{"name": n, "description": d, "input_schema": p} for n, d, p in self.tools]
            # As Claude Code does, it marks the newest message, which for that must be a list of blocks.
            marked = {"type": "text", "text": self.turns[-1], "cache_control": {"type": "ephemeral"}}
            turns[-1]["content"] = [marked]
            body = {"system": self.system, "messages": turns, "max_tokens": 1}
        elif path == "/v1/responses":
            tools = [{"type": "function", **each} for each in functions]
            body = {"instructions": self.system, "input": turns, "max_output_tokens": 1, "store": False}
        else:
            tools = [{"type": "function", "function": each} for each in functions]
            body = {"messages": [{"role": "system", "content": self.system}, *turns], "max_tokens": 1}
        return body | ({"tools": tools} if tools else {})


def system_place(path):
    return dict(zip(PATHS, ("messages[0]", "system", "instructions", "prompt"), strict=True))[path]


def turn_place(path, number):
    places = (f"messages[{number + 1}]", f"messages[{number}]", f"input[{number}]", "prompt")
    return dict(zip(PATHS, places, strict=True))[path]


class Application:
    """The seed chooses its sizes, its kind of text, and whether it has conversations and tools."""

    def __init__(self, habit, seed, num_requests=12):
        self.habit, self._seed, self._num_requests = habit, f"{habit}/{seed}", num_requests
        rng = random.Random(self._seed)
        size, phrase = rng.choice((800, 1500, 4000)), rng.choice((None, None, None, "Be brief and kind. "))
        if phrase and habit != "shuffled_rules":
            self._rules = [phrase * (size // 8 // len(phrase))] * 8
        else:
            self._rules = [prose(rng, max(size // 8, 200)) + "\n" for _ in range(8)]
        has_tools = (
            habit in ("shuffled_tools", "value_in_tool", "shuffled_keys", "agent") or rng.random() < 0.3
        )
        self._tools = [tool(rng, f"tool_{n}") for n in range(rng.randint(6, 9) * has_tools)]
        self._documents = [prose(rng, 700) for _ in range(60)]
        self._write, self._turn_bytes = rng.choice((prose, noise)), rng.choice((40, 200, 600))
        self._num_turns = rng.choice((1, 3, 6))
        if habit in ("sliding_window", "pruned_results", "agent"):
            self._num_turns, self._turn_bytes = num_requests, rng.choice((400, 800))
        elif habit in ("value_last", "coarse_clock"):
            self._num_turns, self._turn_bytes = 6, rng.choice((200, 600))
        elif habit in ("all_new", "retrieval", "value_in_question"):
            self._num_turns = 1

    def prompts(self, *, mended=False):
        """Its conversations take turns. Mending changes nothing but what the advice says."""
        rng = random.Random(f"{self._seed}/requests")
        histories = [[] for _ in range(self._num_requests // self._num_turns)]
        for turn in range(self._num_turns):
            for history in histories:
                history += [self._write(rng, self._turn_bytes) for _ in range(2 if turn else 1)]
                yield self._prompt(random.Random(rng.random()), turn, history, mended)

    def _prompt(self, rng, turn, history, mended):
        rules, tools, habit = list(self._rules), list(self._tools), self.habit
        value = f"Request {rng.getrandbits(64):x} at 12:{rng.randrange(60)}:{rng.random() * 60:.3f}. "
        if habit == "coarse_clock":
            value = f"It is now 12:{turn:02}. "
        at = {"timestamp": 0, "coarse_clock": 0, "request_id": 4, "value_last": 8}.get(habit)
        if habit == "value_in_question":
            history[0] = ("" if mended else value) + self._documents[0] + self._documents[1] + history[0]
        if mended and (at is not None or habit in ("value_in_question", "value_in_tool")):
            history[-1] += value.rstrip()
        turns = list(history)
        if habit == "all_new":
            rules = [self._write(rng, 1500)]
            tools = []
        elif habit == "retrieval":
            turns[0] = "\n".join([*rng.sample(self._documents, 4), turns[0]])
        elif mended:
            pass
        elif at is not None:
            rules.insert(at, value)
        elif habit == "shuffled_tools":
            rng.shuffle(tools)
        elif habit == "shuffled_rules":
            rng.shuffle(rules)
        elif habit == "value_in_tool":
            tools[1] = (tools[1][0], value + tools[1][1], tools[1][2])
        elif habit == "shuffled_keys":
            for number, (name, description, schema) in enumerate(tools):
                fields = rng.sample(list(schema["properties"].items()), len(schema["properties"]))
                tools[number] = (name, description, schema | {"properties": dict(fields)})
        elif habit == "sliding_window":
            turns = turns[-7:]
        elif habit == "pruned_results":
            turns[2:-5:2] = ["[cleared]"] * len(turns[2:-5:2])
        return Prompt("".join(rules).strip(), tools, turns)
