"""A template that is resumed from its last turn writes what Jinja's own sandbox does from the start."""

import json
import random

import jinja2.sandbox
import pytest

from kvroute_protocols.apis.prompt_format import Chat
from kvroute_router.text.chat_prompt import ChatPrompt
from kvroute_router.text.chat_turn import NO_TURN, ChatTurn, packed_messages
from kvroute_router.text.template import ChatTemplates, TemplateError
from kvroute_router.text.turn_cache import common_length

PLAIN_JINJA = jinja2.sandbox.ImmutableSandboxedEnvironment(
    trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
)
PLAIN_JINJA.filters["tojson"] = lambda value: json.dumps(value, ensure_ascii=False)
START = "{% set ns = namespace(n=0, seen=[], last=-1) %}{% set rest = messages[1:] %}"
# What may come before the loop, what it goes over, and what may be in it.
BEFORE = [
    "{{ messages[0].content }}",
    "{{ messages | length }}",
    "{{ tools | tojson }}",
    "{% for m in messages %}{% if m.role == 'user' %}{% set ns.last = loop.index0 %}{% endif %}{% endfor %}",
    "{% set final = messages[-1] %}",
    "{% set same = ns if flag else namespace(n=0, seen=[], last=-1) %}",
    "{% set ns.all = messages %}",
    "{% set turn = cycler('a', 'b', 'c') %}",
    "{% macro show(at) %}{{ messages[at].role }}{{ flag }}{% endmacro %}",
    "{% macro count() %}{{ messages | length }}{% endmacro %}{% set alias = count %}",
    "{% macro bump() %}{% set ns.n = ns.n + 2 %}{% endmacro %}",
]
OVER = ["messages"] * 4 + [
    "rest",
    "rest",
    "messages[:-1]",
    "messages[::-1]",
    "messages | select",
    "messages if m.extra",
]
INSIDE = [
    "{{ m.content.strip().split('a')[-1] }}{{ m.get('extra') }}{{ m['role'] }}",
    "{{ m | tojson }}",
    "{{ loop.index }}{{ loop.first }}{{ loop.last }}",
    "{{ loop.previtem.role if loop.previtem }}{{ loop.nextitem.content if loop.nextitem }}",
    "{{ loop.revindex }}",
    "{{ loop.changed(m.role) }}",
    "{{ messages[loop.index0 - 1].content }}",
    "{{ messages[loop.index0 - 1].role if not loop.first }}",
    "{{ messages[loop.index0 + 2] }}",
    "{{ rest[loop.index0] }}",
    "{{ messages[7] }}",
    "{{ messages[loop.index:] | length }}",
    "{{ messages[-1] is sameas m }}",
    "{% set ns.n = ns.n + 1 %}{{ ns.n }}",
    "{% set ns.seen = ns.seen + [m.role] %}",
    "{% set ns.inner = namespace(a=loop.index) %}",
    "{% if loop.index0 > ns.last %}{{ m.extra }}{% endif %}",
    "{% if m.role == 'tool' %}{% continue %}{% endif %}",
    "{% if m.content == 'b' and m.extra %}{% break %}{% endif %}",
    "{% for c in m.content %}{{ loop.index }}{{ c }}{% endfor %}",
    "{% set local = local ~ m.role %}{{ local }}",
    "{{ flag }}{{ add_generation_prompt }}{{ tools }}",
    "{{ final }}",
    "{{ same.n if same }}",
    "{{ ns.all | length }}",
    "{{ turn.next() if turn }}",
    "{{ show(loop.index0 // 2) if show }}",
    "{{ alias() if alias }}",
    "{{ bump() if bump }}",
]


def message(rng):
    fields = [
        ("role", rng.choice(["user", "assistant", "tool"])),
        ("content", rng.choice(["a", "b", "ab é"])),
    ]
    # These are all equal in Python, and a template tells them apart.
    fields += [("extra", rng.choice([1, True, 1.0]))] * (rng.random() < 0.4)
    return dict(rng.sample(fields, len(fields)))


def count_resumed(source, rng, fresh):
    """Take a conversation through its turns, and return how many were resumed."""
    templates, messages, flag, resumed = ChatTemplates({"default": source}, {}), [message(rng)], 1, 0
    text, packed, turn = "", b"", NO_TURN
    for _ in range(14):
        if (odds := rng.random()) < 0.25:
            messages[-rng.randint(1, min(6, len(messages)))] = message(rng)
        elif odds < 0.35:
            del messages[max(1, len(messages) - 2) :]
        elif odds < 0.45:
            flag = rng.choice([0, 1, True])
        messages = messages + [message(rng) for _ in range(rng.randrange(4))]
        chat = Chat(messages=messages, variables={"flag": flag})
        common = common_length(packed, packed := packed_messages(messages))
        skipped, rest, progress = templates.render_turn(chat, turn.progress_for(common))
        text, turn = text[:skipped] + rest, ChatTurn.of(messages, packed, ChatPrompt(), progress)
        assert text == fresh(templates, chat), source
        resumed += skipped > 0
    return resumed


def test_a_template_made_of_random_parts_writes_the_same_when_resumed():
    resumed = 0
    for seed in range(200):
        rng = random.Random(seed)
        before = "".join(rng.sample(BEFORE, rng.randrange(4)))
        inside = "".join(rng.sample(INSIDE, rng.randint(1, 3)))
        loop = f"{{% for m in {rng.choice(OVER)} %}}<{{{{ m.content }}}}{inside}>{{% endfor %}}"
        source = START + before + loop + "{{ ns.n }}{{ ns.seen }}{{ ns.inner }}"
        plain = PLAIN_JINJA.from_string(source)

        def fresh(_, chat, plain=plain):
            return plain.render(
                messages=chat.messages, tools=None, add_generation_prompt=True, **chat.variables
            )

        try:
            resumed += count_resumed(source, rng, fresh)
        except TemplateError as error:
            assert isinstance(error.__cause__, jinja2.UndefinedError), source
    assert resumed > 400


@pytest.mark.parametrize("model", ["SmolLM2-135M-Instruct", "SmolLM3-3B"])
def test_real_templates_are_resumed(model, hub_folder):
    folder = hub_folder(model)
    config = json.loads((folder / "tokenizer_config.json").read_text())
    source = config.get("chat_template") or (folder / "chat_template.jinja").read_text()
    # The date would change at midnight.
    source = source.replace("strftime_now", "")
    assert count_resumed(source, random.Random(0), ChatTemplates.render) >= 6


@pytest.mark.parametrize(
    "probe", ["messages[0].pop('role')", "'{0.__class__}'.format(1).x.y", "ns._Namespace__attrs.a.b"]
)
def test_the_short_ways_through_the_sandbox_open_nothing(probe):
    templates = ChatTemplates({"default": f"{{% set ns = namespace(a=1) %}}{{{{ {probe} }}}}"}, {})
    with pytest.raises(TemplateError):
        templates.render(Chat(messages=[{"role": "user", "content": ""}]))
