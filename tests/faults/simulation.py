"""A whole fleet on a virtual clock, under seeded faults. A seed replays a failure.

python -m tests.faults.simulation FIRST_SEED [COUNT]
"""

import asyncio
import logging
import random
import sys
from collections import Counter

from kvroute_router.errors import RequestError
from tests.faults.hosts import Host, HostLoop
from tests.support.fleet import Fleet, tokens
from tests.support.memory_network import MemoryNetwork
from tests.support.traffic import expected_reply

FAULTS_LAST_S = 5.0
NUM_CLIENTS = 12
# Beyond every timeout that a request can meet, several times over.
HANG_S = 300.0
SETTLE_S = 60.0


class Simulation:
    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        self.fleet = Fleet(seed=seed)
        self.network = MemoryNetwork()
        self.hosts = {}
        self.clients = {}
        self.outcomes = Counter()
        self.errors = []
        # Each seed draws its own weather, since steady mild faults never reach the rare paths.
        self.drop, self.repeat, self.delay = (rng.choice((0, 0, 0.01, 0.05, 0.2)) for _ in range(3))
        self.router_settings = {
            "router_queue_threshold": rng.choice((None, 0.5)),
            "min_remote_prefill_tokens": 24,
            "admission_timeout_secs": rng.choice((2.0, 20.0)),
            "stall_timeout": 2.0,
            "failover_timeout": 5.0,
        }
        self.worker_settings = {
            "block_size": 4,
            "num_blocks": rng.choice((32, 128)),
            "num_host_blocks": rng.choice((0, 32)),
            "max_num_batched_tokens": 64,
            "max_num_seqs": rng.choice((1, 256)),
            "speedup": 0.25,
        }
        self.roles = rng.choice((["agg"] * 3, ["agg"] * 2, ["prefill", "decode", "decode"]))

    async def run(self):
        asyncio.get_running_loop().set_exception_handler(lambda loop, context: self.errors.append(context))
        self.fleet.excuse_predictions("messages are lost and pools are small")
        for role in self.roles:
            await self.start_worker(role)
        for _ in range(2):
            await self.start_router()
        await self.fleet.discovered()
        self.fleet.bus.faults, self.network.faults = self.weather, self.damage
        requests = [asyncio.create_task(self.client(number)) for number in range(NUM_CLIENTS)]
        await asyncio.gather(
            asyncio.sleep(FAULTS_LAST_S), *(self.fault() for _ in range(self.rng.randint(0, 4)))
        )
        self.fleet.bus.faults = self.network.faults = None
        await asyncio.wait_for(asyncio.gather(*requests), HANG_S)
        await self.settle()
        await self.fleet.close()
        assert not self.errors, self.errors[0]
        self.outcomes["migrations"] = sum(len(trace.migrations) for trace in self.fleet.traces)
        self.outcomes["retries"] = sum(trace.retries for trace in self.fleet.traces)
        self.outcomes.update(f"waited for {each.waiter.reason}" for each in self.fleet.traces if each.waiter)
        return self.outcomes

    async def settle(self):
        for second in range(int(SETTLE_S) + 1):
            try:
                self.fleet.check_zero(), self.fleet.check_index()
                return
            except AssertionError:
                if second == SETTLE_S:
                    raise
            await asyncio.sleep(1)

    def weather(self, subject, payload):
        rng = self.rng
        copies = 0 if rng.random() < self.drop else 1 + (rng.random() < self.repeat)
        return [rng.expovariate(5) if rng.random() < self.delay else 0 for _ in range(copies)]

    def damage(self, data):
        if not data or self.rng.random() >= self.drop:
            return data
        return self.rng.choice((None, data[:-1], data[:-1] + bytes([data[-1] ^ 1])))

    async def start_worker(self, role, **options):
        host = Host(self.fleet.bus)
        settings = self.worker_settings | options
        [worker] = await host.run(
            self.fleet.add_mock_workers(bus=host, role=role, network=self.network, wait=False, **settings)
        )
        self.hosts[worker] = host

    async def start_router(self):
        host = Host(self.fleet.bus)
        router = await host.run(self.fleet.add_router(bus=host, wait=False, **self.router_settings))
        self.hosts[router], self.clients[router] = host, []

    async def fault(self):
        rng = self.rng
        await asyncio.sleep(rng.uniform(0, FAULTS_LAST_S - 1))
        # Taken out while its fault lasts, so that two faults do not undo each other.
        process = rng.choice(list(self.hosts))
        host, lasts_s = self.hosts.pop(process), rng.choice((0.1, 1, 3))
        kind = rng.choice(("freeze", "partition", "deafen", "mute", "crash", "drain"))
        if kind in ("crash", "drain"):
            await self.restart(process, host, lasts_s, gracefully=kind == "drain")
            return
        host.frozen = kind == "freeze"
        host.can_send, host.can_hear = kind not in ("partition", "mute"), kind not in ("partition", "deafen")
        await asyncio.sleep(lasts_s)
        host.can_send = host.can_hear = True
        host.thaw()
        self.hosts[process] = host

    async def restart(self, process, host, after_s, *, gracefully):
        if process in self.fleet.routers:
            host.can_send = host.can_hear = False
            for connection in self.clients.pop(process):
                connection.cancel()
            await self.fleet.remove_router(process)
            await asyncio.sleep(after_s)
            await self.start_router()
            return
        self.fleet.workers.remove(process)
        host.can_send = host.can_hear = gracefully
        await host.run(process.drain(0.3) if gracefully else process.kill())
        await asyncio.sleep(after_s)
        await self.start_worker(process.card.role, **self.rng.choice(({}, {"worker_id": process.id})))

    async def client(self, number):
        rng = self.rng
        await asyncio.sleep(rng.uniform(0, FAULTS_LAST_S))
        prompt = tokens(rng.choice((0, 16, 48)), rng.randrange(3)) + tokens(rng.randint(1, 30), 10 + number)
        # Quick further turns make a conversation that is worth holding room for.
        for _ in range(rng.choice((1, 1, 3))):
            await self.take_turn(prompt := prompt + tokens(4, number))

    async def take_turn(self, prompt):
        rng = self.rng
        if not self.clients:
            self.outcomes["no router"] += 1
            return
        router = rng.choice(list(self.clients))
        connection = router.bus.run(self.ask(router, prompt, rng.randint(1, 30)))
        self.clients[router].append(connection)
        await asyncio.wait([connection], timeout=rng.expovariate(3) if rng.random() < 0.2 else None)
        connection.cancel()
        await asyncio.wait([connection])
        self.outcomes["disconnected" if connection.cancelled() else connection.result()] += 1

    async def ask(self, router, prompt, max_tokens):
        expected, generation = expected_reply(prompt, max_tokens), None
        try:
            priority = self.rng.choice(("high", "normal", "normal", "batch"))
            generation = await self.fleet.start(prompt, max_tokens, router=router, priority_class=priority)
            while generation.finish is None:
                await generation.wait(len(generation.tokens))
                assert generation.tokens == expected[: len(generation.tokens)]
            assert generation.tokens == expected
        except RequestError as error:
            # A router that has only just started does not know the model yet.
            assert error.status in (404, 503), error
            return "explicit error"
        finally:
            if generation is not None:
                generation.close()
        return "served"


def simulate(seed):
    with asyncio.Runner(loop_factory=HostLoop) as runner:
        return runner.run(Simulation(seed).run())


def run_seeds(simulate):
    logging.disable(logging.WARNING)
    first, count = int(sys.argv[1]), int(sys.argv[2]) if len(sys.argv) > 2 else 1
    totals = Counter()
    for seed in range(first, first + count):
        try:
            totals += simulate(seed)
        except BaseException:
            print(f"Seed {seed} failed.", file=sys.stderr)
            raise
    print(f"{count} seeds passed: {dict(totals)}")


if __name__ == "__main__":
    run_seeds(simulate)
