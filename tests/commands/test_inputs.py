"""The inputs that end, and the flags that choose them, through the command."""

import fcntl
import os
import pty
import select
import shlex
import signal
import subprocess
import sys
import termios
from pathlib import Path

import pytest

from kvroute.cli import main
from kvroute.commands import router, serve, simulate, worker
from kvroute.flags import distinct_options
from tests.support.processes import KVROUTE

ECHO = [KVROUTE, "serve", "--engine", "echo", "--echo-delay-ms", "0"]


class Terminal:
    def __init__(self, *arguments):
        self._ours, theirs = pty.openpty()
        self.process = subprocess.Popen(
            arguments,
            stdin=theirs,
            stdout=theirs,
            stderr=theirs,
            env=os.environ | {"TERM": "xterm"},
            start_new_session=True,
            preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
        )
        os.close(theirs)
        self._unread = b""

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        os.close(self._ours)

    def type(self, text):
        os.write(self._ours, text.encode())

    def read_until(self, text):
        while text.encode() not in self._unread:
            assert select.select([self._ours], [], [], 60)[0], self._unread
            self._unread += os.read(self._ours, 4096)
        before, _, self._unread = self._unread.partition(text.encode())
        return before.decode()


def test_a_terminal_chat_keeps_its_history_and_ends_on_ctrl_c():
    with Terminal(*ECHO, "-i", "--context-length", "50") as terminal:
        terminal.read_until("> ")
        terminal.type("héllo \x1b[2J there\n")
        assert terminal.read_until("> ").splitlines()[1] == "héllo [2J there"
        # Short enough alone, but not after the first turn.
        terminal.type("a second line\n")
        assert "maximum context length" in terminal.read_until("> ")
        terminal.type("ok\n")
        assert terminal.read_until("> ").splitlines() == ["ok", "ok"]
        terminal.type("\x03")
        assert terminal.process.wait(30) == 0


def test_a_batch_shows_its_progress_and_an_interrupted_one_does_not_claim_success(tmp_path):
    (path := tmp_path / "in.jsonl").write_text('{"text": "a"}\n{"text": "%s"}' % ("x" * 8000))
    with Terminal(*ECHO, "--echo-delay-ms", "20", "--input", f"batch:{path}") as terminal:
        terminal.read_until("1/2")
        terminal.process.send_signal(signal.SIGTERM)
        assert terminal.process.wait(30) == 130


def test_a_bad_line_sets_the_exit_status(tmp_path):
    (path := tmp_path / "in.jsonl").write_text('{"text": "a"}\nb\n')
    done = subprocess.run([*ECHO, "--input", f"batch:{path}"], capture_output=True, text=True, timeout=60)
    assert done.returncode == 1 and "1 of 2 lines failed (line 2)" in done.stderr.splitlines()[-1]


def test_all_of_standard_input_is_one_message_and_only_the_reply_is_printed():
    command = [*ECHO, "--input", "stdin", "--model-path", "named", "--endpoint", "dyn://a.b.c"]
    done = subprocess.run(
        command, input="one\r\n\r\ntwo\r\n".encode("utf-8-sig"), capture_output=True, timeout=60
    )
    assert (done.returncode, done.stdout) == (0, b"one\n\ntwo\n")
    assert b"joined with model 'named'" in done.stderr


@pytest.mark.parametrize(
    ("shell", "status", "words"),
    [("{} <&-", 1, "Standard input is empty"), ("echo hi | {} | true; exit ${{PIPESTATUS[1]}}", 141, "")],
)
def test_a_closed_stream_gives_no_traceback(shell, status, words):
    command = shell.format(shlex.join([*map(str, ECHO), "--input", "stdin"]))
    done = subprocess.run(["bash", "-c", command], capture_output=True, text=True, timeout=60)
    assert done.returncode == status and words in done.stderr and "Traceback" not in done.stderr


def refusal(capsys, *arguments):
    try:
        assert main(arguments) == 1
    except SystemExit as stop:
        assert stop.code == 2
    [line] = capsys.readouterr().err.splitlines()
    return line


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("router --input htp", "not 'htp'"),
        ("router --input dyn://a.b.c", "kvroute worker --endpoint dyn://a.b.c"),
        ("router -i --kserve-grpc-server", "Keep one"),
        ("router --grpc-metrics-port 9", "needs --input grpc"),
        ("router --batch-concurrency 9", "needs --input batch"),
        ("router -i --api-keys keys.toml", "Remove --api-keys"),
        ("router --router-reset-states", "needs router_durable_kv_events"),
        ("router --router-durable-kv-events --namespace-prefix a", "one namespace"),
        ("router --model-path folder", "--model-path is not supported: routers get tokenizers"),
        ("router --router-ttl=5", "use --router-ttl-secs"),
        ("worker --data-parallel-size 2", "use --num-workers"),
        ("serve a --model-path b", "different models"),
        ("serve --endpoint dyn://a.b.c --namespace b", "different namespaces"),
    ],
)
def test_flags_that_cannot_work_are_refused_by_name(capsys, arguments, words):
    assert words in refusal(capsys, *arguments.split())


@pytest.mark.parametrize("command", [router, worker, serve], ids=lambda command: command.__name__)
def test_a_wrong_value_of_any_option_is_refused_with_its_name_and_range(command):
    for option in distinct_options(command.Settings):
        if not option.accepts.startswith("text"):
            for wrong in ("-7e9", "nan", "maybe", "9" * 30):
                with pytest.raises(ValueError) as caught:
                    option.parse([wrong] if option.repeatable else wrong, option.flags[0])
                assert str(caught.value).startswith(f"{option.flags[0]} must be {option.accepts}, not ")


def test_numbers_in_a_list_are_read_as_single_ones_are():
    [speeds] = [option for option in distinct_options(simulate.Settings) if option.name == "worker_speeds"]
    assert speeds.parse(["1, .5", "2."], "--worker-speeds") == (1, 0.5, 2)


def test_the_manuals_program_runs():
    page = Path(__file__).parents[2] / "docs" / "python-api.md"
    program = page.read_text().split("```python\n")[1].split("```")[0]
    done = subprocess.run([sys.executable, "-c", program], input=b"hello", capture_output=True, timeout=60)
    assert (done.returncode, done.stdout, done.stderr) == (0, b"hello\n", b"")
