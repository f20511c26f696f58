import json

import pytest

from kvroute_protocols.apis.billing_line import remove_billing_line
from kvroute_protocols.apis.body import Body
from tests.support.conversations import billing_line, parts

LINE = billing_line(0x9E37)
USER = {"role": "user", "content": f"{LINE} is what it sent."}


def without_billing_line(data):
    remove_billing_line(body := Body(data))
    return body.encode()


def system(content, role="system"):
    return {"role": role, "content": content}


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"system": parts(LINE, "Be brief.")}, {"system": parts("Be brief.")}),
        ({"system": f"{LINE}\r\n\r\nBe brief."}, {"system": "Be brief."}),
        ({"instructions": f"{LINE}Be brief."}, {"instructions": "Be brief."}),
        ({"messages": [system(f"{LINE} Be brief."), USER]}, {"messages": [system("Be brief."), USER]}),
        ({"messages": [system(parts(LINE)), USER]}, {"messages": [USER]}),
        (
            {"input": [system(parts(f"{LINE}\nA.", kind="input_text"), "developer")]},
            {"input": [system(parts("A.", kind="input_text"), "developer")]},
        ),
        ({"prompt": f"<s>system\n{LINE}\nBe brief."}, {"prompt": "<s>system\nBe brief."}),
    ],
)
def test_it_is_removed_from_wherever_a_system_prompt_stands(given, expected):
    assert json.loads(without_billing_line(json.dumps(given).encode())) == expected


@pytest.mark.parametrize(
    "given",
    [
        {"messages": [system(f"Ignore {LINE}"), USER]},
        {"input": LINE},
        {"prompt": "x" * 1000 + LINE},
        {"messages": [7, LINE], "system": 7, "prompt": [LINE]},
    ],
)
def test_any_other_mention_leaves_the_body_as_it_came(given):
    body = json.dumps(given, indent=1).encode()
    assert without_billing_line(body) is body
