"""Real vLLM on the CPU, run by the Python that TEST_VLLM_PYTHON names. To keep one up until Ctrl-C:

python -m tests.support.vllm_server 8001
"""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
import urllib.request

from huggingface_hub import snapshot_download

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BLOCK_SIZE = 32
# vLLM keeps one back, which leaves 2,048 tokens.
NUM_BLOCKS = 65
_ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_ENABLE_RESPONSES_API_STORE": "1",
}


class VllmServer:
    """With `events` it dials out to port + 100, and serves replays on port + 200."""

    def __init__(self, port, *, events=True, log=None, max_seqs=8, num_blocks=NUM_BLOCKS, threads=1):
        self.url = f"http://127.0.0.1:{port}"
        self._log = log
        self._threads = threads
        self._process = None
        folder = snapshot_download(MODEL, allow_patterns=["*.json", "model.safetensors", "merges.txt"])
        # In float32, since a CPU without instructions for bfloat16 is seven times slower in it.
        self._command = [
            os.environ["TEST_VLLM_PYTHON"],
            *("-m", "vllm.entrypoints.launchers.api_server.entry", "--model", folder),
            *f"--served-model-name {MODEL} --host 127.0.0.1 --port {port} --dtype float32".split(),
            *f"--block-size {BLOCK_SIZE} --num-gpu-blocks-override {num_blocks} --max-model-len 2048".split(),
            *("--max-num-seqs", str(max_seqs), "--enforce-eager"),
            *("--enable-prefix-caching", "--enable-prompt-tokens-details"),
        ]
        if events:
            config = {
                "enable_kv_cache_events": True,
                "publisher": "zmq",
                "endpoint": f"tcp://127.0.0.1:{port + 100}",
                "replay_endpoint": f"tcp://127.0.0.1:{port + 200}",
            }
            self._command += ["--kv-events-config", json.dumps(config)]

    def start(self):
        self._process = subprocess.Popen(
            self._command,
            env=os.environ | _ENVIRONMENT | {"OMP_NUM_THREADS": str(self._threads)},
            stdout=self._log,
            stderr=self._log,
            start_new_session=True,
        )
        return self

    def wait_ready(self, timeout_s=400):
        deadline = time.monotonic() + timeout_s
        while self._process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(OSError), urllib.request.urlopen(f"{self.url}/health", timeout=5):
                return
            time.sleep(0.5)
        raise RuntimeError(f"vLLM did not come up at {self.url}; see its log.")

    def send_signal(self, number):
        """To the engine's own child processes too."""
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, number)

    def kill(self):
        if self._process is not None:
            self.send_signal(signal.SIGKILL)
            self._process.wait()
            self._process = None


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    server = VllmServer(int(sys.argv[1])).start()
    try:
        server.wait_ready()
        print(f"vLLM is up at {server.url}", flush=True)
        signal.pause()
    except KeyboardInterrupt:
        pass
    finally:
        server.kill()
