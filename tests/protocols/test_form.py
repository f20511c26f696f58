"""Multipart forms, held to the standard library's reading of them."""

import email
import email.policy

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvroute_protocols.apis.form import MAX_PARTS, FormBody
from kvroute_protocols.errors import RequestError

TYPE = b"multipart/form-data; boundary=edge"


def part(disposition, content=b"m"):
    return b"--edge\r\nContent-Disposition: form-data; %b\r\n\r\n%b\r\n" % (disposition, content)


MODEL, END = part(b'name="model"'), b"--edge--\r\n"


def read(data):
    message = email.message_from_bytes(b"Content-Type: %b\r\n\r\n%b" % (TYPE, data), policy=email.policy.HTTP)
    named = ((each.get_param("name", header="content-disposition"), each) for each in message.iter_parts())
    return {name: each.get_payload(decode=True) for name, each in named}


@given(
    st.binary(min_size=1).map(lambda data: data + b"."), st.sampled_from([b'"a b.wav"', b"a.wav", rb'"a\"b"'])
)
def test_a_form_goes_on_as_it_came_or_with_only_the_changed_fields(content, filename):
    data = MODEL + part(b'name="file"; filename=' + filename, content) + part(b"name=priority", b"1") + END
    body = FormBody(data, TYPE)
    body.drop_repeated_fields()
    assert (body.get("model"), body.encode()) == ("m", data)
    body.remove(["priority"])
    assert read(body.encode({"model": "größer"})) == {"model": "größer".encode(), "file": content}


@pytest.mark.parametrize(
    "data",
    [
        b"",
        MODEL,
        b"preamble\r\n" + MODEL + END,
        MODEL + END + MODEL,
        MODEL + b"--edge-more\r\n" + END,
        part(b'name="prompt"; name="model"') + END,
        part(b"name*=utf-8''model") + END,
        part(b'name="prompt"\r\nContent-Disposition: form-data; name="model"') + END,
        part(b'name="file"; filename="a\\"; name=\\"model"') + END,
        part(b'name="model"; filename=""') + END,
        part(b'name="vllm_xargs"', b'{"a": NaN}') + END,
        part(b'name="prompt"', b"a" * 70_000) + END,
        MODEL * (MAX_PARTS + 1) + END,
    ],
    ids=range(13),
)
def test_a_form_that_is_broken_or_could_be_read_in_two_ways_is_refused(data):
    with pytest.raises(RequestError) as caught:
        FormBody(data, TYPE)
    assert caught.value.status == 400


def test_json_in_place_of_a_form_is_refused_by_name():
    with pytest.raises(RequestError, match="multipart/form-data"):
        FormBody(b"{}", b"application/json")
