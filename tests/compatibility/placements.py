"""A digest of where each policy places each request, in small seeded simulations.

After changing a policy on purpose, rewrite its rows: python -m tests.compatibility.placements POLICY...
"""

import contextlib
import hashlib
import io
import json
import sys
import tempfile
from pathlib import Path

from kvroute import cli

BASELINE = Path(__file__).with_name("placements.json")
POLICIES = ("affinity", "dynamo", "latency", "least-loaded", "lmetric", "random", "round-robin")
SCENARIOS = {
    "evicting": "chat:requests=120,turns=4,pause=1,output=48 --workers 4 --pool-tokens 16384",
    "uneven": "shared-prefix:requests=120,rate=30,output=48 --workers 4 --worker-speeds 1,0.5",
    "queued": "bursts:requests=120,rate=40,output=32 --workers 3 --router-queue-threshold 1 "
    "--router-peer-pull",
    "disaggregated": "agents:requests=120,turns=6,pause=1,output=32 --workers 5 --prefill-workers 2",
    "no events": "chat:requests=120,turns=4,pause=1,output=48 --workers 4 --no-router-kv-events",
}


def digests(policy):
    """By scenario, a hash of each request's worker, cached tokens and error."""
    found = {}
    for name, arguments in SCENARIOS.items():
        with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
            saved = Path(folder, "run.jsonl")
            assert (
                cli.main(["simulate", *arguments.split(), f"--policy={policy}", "--json", f"--save={saved}"])
                == 0
            )
            results = json.loads(saved.read_text())["results"]
        placements = [(each["worker"], each["cached_tokens"], each["error"]) for each in results]
        found[name] = hashlib.sha256(json.dumps(placements).encode()).hexdigest()[:16]
    return found


def rewrite(policies):
    rows = json.loads(BASELINE.read_text()) if BASELINE.exists() else {}
    BASELINE.write_text(json.dumps(rows | {policy: digests(policy) for policy in policies}, indent=2) + "\n")


if __name__ == "__main__":
    rewrite(sys.argv[1:] or sys.exit(__doc__))
