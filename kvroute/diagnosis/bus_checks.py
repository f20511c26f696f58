"""Whether NATS carries what a fleet sends."""

import asyncio
import secrets
from collections.abc import AsyncIterator

from nats import errors

from kvroute.diagnosis.findings import Finding
from kvroute_protocols.bus.event_log import jetstream_client
from kvroute_protocols.bus.nats import NatsBus
from kvroute_protocols.codec import Reader
from kvroute_protocols.messages import MAX_PROCESS_ID, Heartbeat
from kvroute_protocols.subjects import Subjects

# Above NATS's default limit, so that it travels in parts as a snapshot does.
_TRIAL_BYTES = 2 * 2**20
_SMALL_PAYLOAD_BYTES = 64 * 2**10
_TIMEOUT_S = 5.0
_LISTEN_S = 1.2


async def check_nats(bus: NatsBus, namespace: str, *, needs_jetstream: bool) -> AsyncIterator[Finding]:
    """Yield findings on the connection, on large messages and, if it is needed, on JetStream."""
    if not (client := bus.client).is_connected:
        remedy = "Start nats-server there, or correct --nats and its credentials."
        yield Finding("failure", "nats", f"Cannot connect to NATS: {bus.problem}.", remedy)
        return
    limit = f"{client.max_payload // 1024:,} KiB"
    if not await _carries_a_large_message(bus, namespace):
        message = f"NATS did not deliver a message of 2 MiB, sent in parts of {limit}."
        message = f"NATS reports a {bus.refusal}." if bus.refusal else message
        yield Finding("failure", "nats", message, "Let this user publish and subscribe to kvroute.>")
    elif client.max_payload < _SMALL_PAYLOAD_BYTES:
        message = f"NATS's payload limit is only {limit}, so long prompts travel in many parts."
        yield Finding("warning", "nats", message, "Raise max_payload to its default of 1MB.")
    else:
        yield Finding("ok", "nats", f"NATS delivers messages, and its payload limit is {limit}.")
    if needs_jetstream:
        try:
            async with jetstream_client(bus) as own:
                await own.jetstream(timeout=_TIMEOUT_S).account_info()
            yield Finding("ok", "jetstream", "JetStream is available.")
        except (errors.Error, OSError):
            remedy = "Start nats-server with -js, or leave out --router-durable-kv-events."
            yield Finding(
                "failure", "jetstream", "Durable events need JetStream, which does not answer.", remedy
            )


async def namespaces_with_workers(bus: NatsBus) -> list[str]:
    found: set[str] = set()
    reader: Reader[Heartbeat] = Reader(Heartbeat, lambda beat: found.add(beat.card.namespace))
    unsubscribe = await bus.subscribe(Subjects(None).heartbeats, reader)
    await asyncio.sleep(_LISTEN_S)
    await unsubscribe()
    return sorted(found)


async def _carries_a_large_message(bus: NatsBus, namespace: str) -> bool:
    """Return whether a large message that we send to ourselves arrives unchanged."""
    subject = Subjects(namespace).router_bulk(secrets.randbelow(MAX_PROCESS_ID))
    sent, received = secrets.token_bytes(_TRIAL_BYTES), asyncio.Queue[bytes]()
    unsubscribe = await bus.subscribe(subject, received.put_nowait)
    bus.publish(subject, sent)
    try:
        return await asyncio.wait_for(received.get(), _TIMEOUT_S) == sent
    except TimeoutError:
        return False
    finally:
        await unsubscribe()
