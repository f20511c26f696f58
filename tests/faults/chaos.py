"""`make chaos`: real processes and a three-node NATS cluster, killed and restarted under checked traffic."""

import argparse
import asyncio
import json
import random
import sys
import tempfile
import time
from collections import Counter

from tests.support.nats_server import NatsServer, cluster_configs
from tests.support.processes import Deployment
from tests.support.traffic import Traffic

NUM_WORKERS, NUM_ROUTERS, NUM_NATS_NODES = 8, 2, 3
WORKER = ["builtin", "--engine", "mock", "--num-gpu-blocks", "256"]
# One thing is down at a time, for about this long.
DOWNTIME_S = (0.5, 3.0)


def make_cluster(folder):
    return [NatsServer(folder, config) for config in cluster_configs(NUM_NATS_NODES)]


async def run(folder, cluster, requests, limit_s, rng):
    with Deployment(folder) as deployment:

        def start(kind, *arguments):
            # Each process lists the nodes in an order of its own, so that all of them carry traffic.
            deployment.nats_url = ",".join(node.url for node in rng.sample(cluster, len(cluster)))
            return getattr(deployment, kind)(*arguments)

        routers = [start("router") for _ in range(NUM_ROUTERS)]
        workers = [start("worker", *WORKER) for _ in range(NUM_WORKERS)]
        for router in routers:
            await deployment.ready(router, NUM_WORKERS)
        kills, began = Counter(), time.monotonic()
        async with Traffic([router.url for router in routers], clients=48, output_tokens=(4, 32)) as traffic:
            while traffic.served < requests and time.monotonic() - began < limit_s and not traffic.failures:
                if kills.total() % 2:
                    node = rng.choice(cluster)
                    node.kill()
                    await asyncio.sleep(rng.uniform(*DOWNTIME_S))
                    await asyncio.to_thread(node.start)
                    kills["nats_nodes_killed"] += 1
                else:
                    workers.pop(rng.randrange(len(workers))).kill()
                    await asyncio.sleep(rng.uniform(*DOWNTIME_S))
                    workers.append(start("worker", *WORKER))
                    await workers[-1].says("Started workers")
                    kills["workers_killed"] += 1
                await asyncio.sleep(1)
                print(f"{traffic.served} requests served, {kills.total()} kills", file=sys.stderr)
        for router in routers:
            await deployment.ready(router, NUM_WORKERS)
            await deployment.check(router)
    figures = {"requests": traffic.served, "failures": len(traffic.failures), **kills}
    figures |= {
        "longest_pause_s": round(traffic.longest_pause_s, 2),
        "wall_s": round(time.monotonic() - began),
    }
    print(json.dumps(figures), *traffic.failures[:10], sep="\n")
    return not traffic.failures and traffic.served >= requests


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=10_000)
    parser.add_argument("--limit-s", type=float, default=480)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        cluster = make_cluster(folder)
        try:
            for node in cluster:
                node.start()
            passed = asyncio.run(run(folder, cluster, args.requests, args.limit_s, random.Random(args.seed)))
        finally:
            for node in cluster:
                node.kill()
    sys.exit(not passed)


if __name__ == "__main__":
    main()
