"""Real vLLM, SGLang and llama-server on the CPU, as scripts/ensure-engine.sh installs them.

To keep one up until Ctrl-C, with any further flags for the engine itself:

    python -m tests.support.real_engines vllm|vllm-render|vllm-vision|sglang|llama PORT [FLAG...]
"""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

from tests.support.nats_server import free_port
from tests.support.random_model import ENGINES_DIR, MODEL, default_model_folder, random_model_folder

POOL_TOKENS = 2048
_RECIPES = Path(__file__).with_name("engine_recipes")
_ENVIRONMENT = {
    "DO_NOT_TRACK": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "TOKENIZERS_PARALLELISM": "false",
    "OPENBLAS_NUM_THREADS": "1",
    # Compiling their modules is much of the cost of a start, so the first start keeps the result.
    "PYTHONDONTWRITEBYTECODE": "",
}


class RealEngine:
    """`flags` go last, so they override ours. `root` is a model's folder, by default the random model's.

    `events` is False for none, or a map of changes to --kv-events-config.
    """

    # As in --engine, the folder that it is installed in, and the tokens in one of its cache's pages.
    kind = home = ""
    page_size = 1
    environment = {}
    ready_path = "/health"

    def __init__(
        self,
        port=None,
        *flags,
        root=None,
        events=True,
        pool_tokens=POOL_TOKENS,
        max_seqs=8,
        threads=1,
        log=None,
    ):
        self.port = port or free_port()
        self.url, self.model, self.root = (
            f"http://127.0.0.1:{self.port}",
            MODEL,
            root or random_model_folder(),
        )
        self.pool_tokens, self.max_seqs = pool_tokens, max_seqs
        self._flags, self._threads, self._log = flags, threads, log
        self._events = events and {
            "publisher": "zmq",
            **self._event_endpoints(),
            **({} if events is True else events),
        }
        self.own_variables = {}
        self._process = None

    @classmethod
    def at(cls, url):
        """One that is already running with this module's defaults, and that its owner stops."""
        engine = cls(int(url.rpartition(":")[2]))
        engine.url = url
        return engine

    @property
    def pid(self):
        return self._process.pid

    @property
    def is_ours(self):
        return self._process is not None

    @classmethod
    def programs(cls):
        folder = ENGINES_DIR / cls.home / "bin"
        if not folder.exists():
            raise RuntimeError(f"{cls.home} is not installed. Run `sh scripts/ensure-engine.sh {cls.home}`.")
        return folder

    @classmethod
    def variables(cls, threads=1):
        """Returns the whole environment for one of the engine's processes."""
        own = {"OMP_NUM_THREADS": str(threads), "PATH": f"{cls.programs()}:{os.environ['PATH']}"}
        return os.environ | _ENVIRONMENT | {"PYTHONPATH": ""} | cls.environment | own

    def start(self):
        program, *arguments = self._command()
        address = ("--host", "127.0.0.1", "--port", str(self.port))
        self._process = subprocess.Popen(
            [self.programs() / program, *arguments, *address, *self._flags],
            env=self.variables(self._threads) | self.own_variables,
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=self._log,
            start_new_session=True,
        )
        return self

    def wait_ready(self, timeout_s=900):
        # One that we did not start should be up already.
        deadline = time.monotonic() + (timeout_s if self._process else 15)
        while (self._process is None or self._process.poll() is None) and time.monotonic() < deadline:
            with contextlib.suppress(OSError), urllib.request.urlopen(self.url + self.ready_path, timeout=5):
                return self
            time.sleep(0.5)
        raise RuntimeError(f"{self.home} did not come up at {self.url}; see its log.")

    def send_signal(self, number):
        """To the engine's own child processes too."""
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, number)

    def wait(self):
        return self._process.wait()

    def kill(self):
        if self._process is not None:
            self.send_signal(signal.SIGKILL)
            self._process.wait()
            self._process = None

    def _event_endpoints(self):
        """Returns the endpoints in the form that kvroute advises for this engine."""
        return {}

    def _command(self):
        raise NotImplementedError


class VllmServer(RealEngine):
    kind = home = "vllm"
    page_size = 32
    environment = {
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "VLLM_CPU_KVCACHE_SPACE": "1",
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        "VLLM_ENABLE_RESPONSES_API_STORE": "1",
        # With the executor below, the model runs in the scheduler's process, which saves starting a third.
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
        # For /reset_prefix_cache.
        "VLLM_SERVER_DEV_MODE": "1",
    }

    def _event_endpoints(self):
        return {"endpoint": "tcp://*:0", "replay_endpoint": "tcp://*:0"}

    def _command(self):
        events = self._events and json.dumps({"enable_kv_cache_events": True, **self._events})
        return [
            # `vllm serve` looks for a distribution named vllm, and this build has another name.
            *("python", "-m", "vllm.entrypoints.launchers.api_server.entry", "--model", self.root),
            *f"--served-model-name {self.model} --dtype float32 --enforce-eager".split(),
            *f"--distributed-executor-backend uni --max-num-seqs {self.max_seqs}".split(),
            *f"--block-size {self.page_size} --max-model-len {self.pool_tokens}".split(),
            # vLLM keeps one block back.
            *("--num-gpu-blocks-override", str(self.pool_tokens // self.page_size + 1)),
            *("--enable-prefix-caching", "--enable-prompt-tokens-details", "--shutdown-timeout", "120"),
            *("--enable-auto-tool-choice", "--tool-call-parser", "hermes"),
            *(("--kv-events-config", events) if events else ()),
        ]


class VllmRenderServer(VllmServer):
    """Has /tokenize and the render routes, and loads no weights."""

    def _command(self):
        return [
            *("python", "-m", "vllm.entrypoints.launchers.render.entry", "--model", self.root),
            *("--served-model-name", self.model, "--enable-auto-tool-choice", "--tool-call-parser", "hermes"),
            "--trust-request-chat-template",
        ]


class VllmVisionServer(VllmServer):
    """Serves a tiny LLaVA whose greedy answer depends on the image, and has the render routes."""

    environment = VllmServer.environment | {"PYTHONPATH": str(_RECIPES / "without_torchvision")}

    def __init__(self, port=None, *flags, **options):
        super().__init__(
            port, "--enable-scale-out", *flags, root=str(ENGINES_DIR / "random-llava"), **options
        )

    def _command(self):
        if not Path(self.root, "preprocessor_config.json").exists():
            writer = [self.programs() / "python", "-I", _RECIPES / "llava.py"]
            subprocess.run([*writer, default_model_folder(), self.root], check=True)
        return super()._command()


class SglangServer(RealEngine):
    kind = home = "sglang"
    ready_path = "/ready"
    environment = {"SGLANG_USE_CPU_ENGINE": "1", "TORCHDYNAMO_DISABLE": "1"}

    def _event_endpoints(self):
        return {name: f"tcp://127.0.0.1:{free_port()}" for name in ("endpoint", "replay_endpoint")} | {
            "bind": True
        }

    def _command(self):
        events = self._events and json.dumps(self._events)
        return [
            *("python", "-m", "sglang.launch_server", "--model-path", self.root),
            *f"--served-model-name {self.model} --device cpu --dtype float32".split(),
            *("--attention-backend", "torch_native", "--sampling-backend", "pytorch"),
            # Without the last, an idle server spins.
            *("--disable-overlap-schedule", "--sleep-on-idle"),
            *f"--max-total-tokens {self.pool_tokens} --context-length {self.pool_tokens}".split(),
            *f"--max-running-requests {self.max_seqs} --page-size {self.page_size}".split(),
            *("--enable-cache-report", "--enable-metrics", "--tool-call-parser", "qwen"),
            "--trust-request-chat-template",
            # A prefill or decode server refuses this.
            *("--enable-response-store",) * ("--disaggregation-mode" not in self._flags),
            *(("--kv-events-config", events) if events else ()),
        ]


class LlamaServer(RealEngine):
    """It has no events, and each of its `max_seqs` slots holds one prompt of up to `pool_tokens`."""

    kind, home = "openai", "llama"

    def _command(self):
        weights = ENGINES_DIR / self.home / f"{Path(self.root).name}.gguf"
        if not weights.exists():
            converter = _RECIPES / "llama.py"
            subprocess.run(
                [ENGINES_DIR / self.home / "gguf/bin/python", "-I", converter, self.root, weights], check=True
            )
        return [
            *("llama-server", "--model", weights, "--alias", self.model, "--jinja"),
            *f"--parallel {self.max_seqs} --ctx-size {self.max_seqs * self.pool_tokens}".split(),
            *f"--threads {self._threads} --poll 0".split(),
        ]


SERVERS = {
    "vllm": VllmServer,
    "vllm-render": VllmRenderServer,
    "vllm-vision": VllmVisionServer,
    "sglang": SglangServer,
    "llama": LlamaServer,
}

if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    server = SERVERS[sys.argv[1]](int(sys.argv[2]), *sys.argv[3:]).start()
    try:
        print(f"{sys.argv[1]} is up at {server.wait_ready().url}", flush=True)
        sys.exit(f"{sys.argv[1]} has died, with the status {server.wait()}.")
    except KeyboardInterrupt:
        pass
    finally:
        server.kill()
