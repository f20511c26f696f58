"""Rollouts, rates and the usage log, with real processes.

python -m benchmarks.teams rate
python -m benchmarks.teams usage --engines mock
python -m benchmarks.teams rollout usage --engines vllm --requests 400
python -m venv DIR && DIR/bin/pip install 'litellm[proxy]'
python -m benchmarks.teams gateway --litellm DIR/bin/litellm
"""

import argparse
import asyncio
from contextlib import nullcontext

from benchmarks.teams import gateway, rate, rollout, usage
from benchmarks.teams.fleet import vllm_servers


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("scenarios", nargs="+", choices=("rollout", "rate", "usage", "gateway"))
    parser.add_argument(
        "--engines", choices=("mock", "stand-in", "vllm"), default="mock", help="not for rate"
    )
    parser.add_argument("--stage-seconds", type=float, default=10)
    parser.add_argument("--requests", type=int, default=5000)
    parser.add_argument("--litellm", default="litellm", metavar="PROGRAM")
    args = parser.parse_args()
    with vllm_servers() if args.engines == "vllm" else nullcontext(args.engines) as engines:
        for scenario in args.scenarios:
            if scenario == "rollout":
                for routers in (1, 2):
                    asyncio.run(rollout.run(engines, routers, args.stage_seconds))
            elif scenario == "usage":
                asyncio.run(usage.run(engines, args.requests))
            else:
                asyncio.run(rate.run() if scenario == "rate" else gateway.run(engines, args.litellm))


if __name__ == "__main__":
    main()
