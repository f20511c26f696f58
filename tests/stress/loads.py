"""What the heavy clients send. Each is a function of the router's port that returns the answers it got.

They block, on threads of their own, and their bodies are made beforehand, so the bystanders are not held up.
"""

import base64
import gzip
import http.client
import json
import random
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from functools import partial
from typing import NamedTuple

from tests.stress.engine import CONTEXT_TOKENS
from tests.support.stand_in_engine import MODEL

MIB = 2**20
CHAT = "/v1/chat/completions"
PATIENCE_S = 100
# Each is one token.
_WORDS = [" river", " stone", " of", " the", " music", " and", " to", " bread"]
_HEALTH = b"GET /health HTTP/1.1\r\nhost: x\r\n"
_POST = f"POST {CHAT} HTTP/1.1\r\nhost: x\r\n".encode()


class Answer(NamedTuple):
    # `served`, an error's status and code, or what became of the connection.
    outcome: str
    message: str = ""
    # The connection was closed during the upload, which urllib would show in place of the answer.
    is_cut: bool = False


def words(tokens):
    return "".join(random.choices(_WORDS, k=tokens))


def chat(content, **fields):
    messages = [{"role": "user", "content": content}]
    return json.dumps(
        {"model": MODEL, "stream": True, "max_tokens": 1, "messages": messages, **fields}
    ).encode()


def image_chat(images):
    url = "data:image/png;base64," + base64.b64encode(random.randbytes(4_000_000)).decode()
    return chat([{"type": "image_url", "image_url": {"url": url}}] * images)


def post(port, body, headers=b"", patience_s=PATIENCE_S):
    """As urllib does: the reply is not looked at until the whole body has been sent."""
    head = b"%b%bconnection: close\r\ncontent-length: %d\r\n\r\n" % (_POST, headers, len(body))
    return _exchange(port, head, body, patience_s=patience_s)


def _connect(port, patience_s=PATIENCE_S):
    return socket.create_connection(("127.0.0.1", port), patience_s)


def _exchange(port, *pieces, patience_s=PATIENCE_S):
    with _connect(port, patience_s) as link:
        return _answer(link, *pieces)


def _answer(link, *pieces):
    is_cut = True
    try:
        with suppress(ConnectionError):
            for piece in pieces:
                link.sendall(piece)
            is_cut = False
        with closing(http.client.HTTPResponse(link)) as reply:
            reply.begin()
            body = reply.read()
    except TimeoutError:
        return Answer("left")
    except (OSError, http.client.HTTPException) as error:
        return Answer("reset", repr(error))
    if reply.status == 200:
        return Answer("served") if body.endswith(b"[DONE]\n\n") else Answer("broken", repr(body[-300:]))
    error = json.loads(body)["error"]
    return Answer(f"{reply.status} {error['code']}", error["message"], is_cut)


def _at_once(calls, threads=None):
    with ThreadPoolExecutor(threads or len(calls)) as pool:
        return list(pool.map(lambda call: call(), calls))


def _posts(bodies, **options):
    return lambda port: _at_once([partial(post, port, body, **options) for body in bodies])


def large_bodies():
    return _posts([chat((words(250_000) * 40)[: 40 * MIB])] * 20)


def wide_bodies():
    """One emoji makes a string take four bytes a character. Half are just short enough to be tokenized."""
    text = "🙂" + words(250_000) * 30
    return _posts([chat(text[: 30 * MIB]), chat(text[: 8 * CONTEXT_TOKENS - 1000])] * 10, patience_s=10)


def compressed_bodies():
    body = gzip.compress(chat("word " * 8 * MIB), 1)
    return _posts([body] * 20, headers=b"content-encoding: gzip\r\n")


def large_headers():
    heads = [_HEALTH + b"x-a: bb\r\n" * (50 * MIB // 9), _HEALTH + b"x-a: " + b"b" * 88 * MIB]
    return lambda port: _at_once([partial(_exchange, port, head, b"\r\n\r\n") for head in heads])


def idle_connections():
    """300 that send nothing, half a head or half a body. Those that have begun wait for their answer."""
    starts = [b"", _HEALTH, _POST + b"content-length: 99\r\n\r\n{"] * 100

    def run(port):
        with ExitStack() as stack:
            links = []
            for start in starts:
                links.append(stack.enter_context(_connect(port, 30)))
                links[-1].sendall(start)
                time.sleep(0.002)
            return [_answer(link) for link, start in zip(links, starts, strict=True) if start]

    return run


def endless_prompts():
    stays = _posts([chat(" " * 10 * MIB), chat(words(1_300_000))])
    leaving = [chat(" " * 4 * MIB)] * 6 + [chat(words(900_000))] * 6 + [chat(" " * MIB)] * 2
    return together(stays, _posts(leaving, patience_s=2))


def oversized_bodies():
    return _posts([b" " * 70 * MIB] * 3)


def many_choices():
    return _posts([chat(words(120_000), n=128) for _ in range(8)], patience_s=20)


def logged_requests():
    hello = chat("Hello")

    def run(port):
        return _at_once([partial(post, port, hello), partial(_exchange, port, b"not HTTP\r\n")] * 500, 8)

    return run


def together(*loads):
    return lambda port: [
        each for answers in _at_once([partial(load, port) for load in loads]) for each in answers
    ]
