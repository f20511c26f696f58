"""A later release may keep blocks in a tier that this one has never heard of."""

import msgspec

from kvroute_protocols.blocks import NO_PARENT, Run, Tier, update_digest
from kvroute_protocols.codec import Reader, encode
from kvroute_protocols.messages import EventBatch, Removed, Snapshot, Stored
from kvroute_router.core.index.sync import IndexSync
from kvroute_router.core.index.tree import PrefixIndex

ON_HOST = Run(NO_PARENT, b"a" * 16, Tier.HOST)
ON_DISK = [Run(NO_PARENT, b"a" * 16, 2), Run(NO_PARENT, b"b" * 16, 2)]


def received(message):
    heard = []
    Reader(type(message), heard.append)(encode(message))
    (decoded,) = heard
    return decoded


def test_a_batch_is_applied_without_its_unknown_runs():
    sync = IndexSync(index := PrefixIndex(), lambda slot: None)
    events = [Stored(ON_HOST), *map(Stored, ON_DISK), Removed(ON_DISK[0])]
    sync.on_batch(1, received(EventBatch(worker=1, epoch=1, seq=1, events=events)).events)
    sync.advance(1000)
    sync.on_heartbeat(1, update_digest(0, ON_HOST.ids, Tier.HOST, 1))
    assert (sync.seq, sync.resyncing, index.runs_of(sync.slot)) == (1, False, [ON_HOST])


def test_a_snapshot_is_loaded_and_audited_without_its_unknown_runs():
    sync = IndexSync(index := PrefixIndex(), lambda slot: None)
    sync.resync()
    nonce = sync.take_snapshot_request(0)
    snapshot = received(Snapshot(worker=1, epoch=1, nonce=nonce, seq=5, runs=[*ON_DISK, ON_HOST]))
    sync.on_snapshot(snapshot, 0)
    sync.advance(1000)
    assert index.runs_of(sync.slot) == [ON_HOST]
    audit = sync.begin_audit()
    sync.on_snapshot(msgspec.structs.replace(snapshot, nonce=audit.nonce), 0)
    sync.advance(1000)
    assert (audit.missing, audit.extra) == (0, 0)
