import pytest

from kvroute_protocols.errors import UserError


async def test_standard_input_is_read_in_its_encoding_or_refused(start_input, tmp_path, monkeypatch, capsys):
    opened = await start_input("stdin")

    async def answer(encoding):
        (path := tmp_path / "message").write_bytes("héllo\r\n".encode(encoding))
        with path.open() as file:
            monkeypatch.setattr("sys.stdin", file)
            await opened.run()
        return capsys.readouterr().out

    assert await answer("utf-16") == "héllo\n"
    with pytest.raises(UserError, match="not UTF-8"):
        await answer("cp1252")
