"""`json.detect_encoding` is undocumented, so what we need of it is held here."""

import io

import pytest

from kvroute_protocols.user_files import open_text

WIDE = ["utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"]


def read(data, *errors):
    return open_text(io.BufferedReader(io.BytesIO(data)), *errors).read()


@pytest.mark.parametrize("encoding", ["utf-8", *WIDE])
@pytest.mark.parametrize("mark", ["", "\ufeff"])
def test_a_file_reads_the_same_however_it_was_saved(encoding, mark):
    for text in ("", "a", "\n", '{"text": "naïve 数据 🙂"}\n\n# é\n'):
        for newline in ("\n", "\r\n", "\r"):
            assert read((mark + text.replace("\n", newline)).encode(encoding)) == text


def test_one_bad_byte_changes_how_nothing_else_is_read():
    data = "aé\nb".encode() + b"\xe9" + "\n数据".encode()
    assert read(data, "replace") == "aé\nb\ufffd\n数据"
    with pytest.raises(UnicodeError):
        read(data)
