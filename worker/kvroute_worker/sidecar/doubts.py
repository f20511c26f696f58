"""Why an engine's cache is not known exactly, and what would help."""

import msgspec

from kvroute_worker.sidecar.feed import ATTACHED_WARM, Feed
from kvroute_worker.sidecar.mirror import Mirror
from kvroute_worker.sidecar.probe import RankFacts, RankLoad


class Doubt(msgspec.Struct, frozen=True):
    """Without a reason, the cache is known."""

    reason: str = ""
    remedy: str = ""
    # The events still predict better than remembered placements, which do not see evictions.
    trust_events: bool = False
    has_gap: bool = False


def doubt_about_feed(facts: RankFacts, feed: Feed | None, flags: str, *, is_shared: bool) -> Doubt | None:
    """`flags` switch the engine's events on, and are empty if it has none."""
    restart = f"Restart the engine with {flags}"
    if not flags:
        return Doubt(
            "An OpenAI-compatible server publishes no cache events.",
            "Nothing is wrong: placements are remembered. For vLLM or SGLang, use --engine vllm or sglang.",
        )
    if not facts.prefix_caching:
        return Doubt("Its prefix caching is off.", f"Turn it on. {restart}")
    if feed is None:
        return Doubt(
            "It publishes no cache events, or does not say where.",
            f"{restart}. If it has those flags, give their endpoints in --engine-events and --engine-replay.",
        )
    if is_shared:
        return Doubt(
            f"Another engine on its host also has the event endpoint {feed.source.endpoint}.",
            "Give the address that reaches each of them in --engine-events and --engine-replay.",
        )
    if not feed.connected:
        return Doubt(
            f"There is no connection to its event endpoint {feed.source.endpoint}.",
            "Open that port to kvroute, or give the address that reaches it in --engine-events.",
        )
    return None


def doubt_about_events(
    facts: RankFacts, feed: Feed, mirror: Mirror, load: RankLoad, flags: str
) -> Doubt | None:
    if size := mirror.other_page_size:
        return Doubt(
            f"Its events have {size}-token blocks, unlike its description.", f"Set --block-size {size}."
        )
    # Until a first batch shows its number, only the engine's own count can say that it is empty.
    gap = mirror.gap or (ATTACHED_WARM if not feed.positioned and load.queried_tokens != 0 else "")
    if mirror.has_other_groups or facts.is_hybrid:
        return Doubt(
            "The model has sliding-window or state layers, whose caches are not followed, so a predicted hit "
            "is an upper bound.",
            "For sliding windows, restart vLLM with --disable-hybrid-kv-cache-manager, or SGLang with "
            "--disable-hybrid-swa-memory. Both then hold fewer tokens.",
            trust_events=mirror.has_read_a_page,
            has_gap=bool(gap),
        )
    if gap:
        remedy = "Each prompt is learned as it is used, and it is exact again once its cache has turned over."
        if feed.replay_is_silent:
            remedy += f" Open its replay endpoint {feed.source.replay_endpoint} to kvroute."
        elif not feed.source.replay_endpoint:
            remedy += f" To prevent this, give it {flags}"
        return Doubt(gap, remedy, trust_events=True, has_gap=True)
    if mirror.host_hides_pages:
        return Doubt(
            "Its events for host memory name one block of each chunk, so hits there are not predicted.",
            'Restart vLLM with "self_describing_kv_events":true in its kv_connector_extra_config.',
            trust_events=True,
        )
    if mirror.host_hides_removals:
        return Doubt(
            "Its host memory reports no removals, so what is stored there is believed for ten minutes.",
            "Run LMCache in a process of its own, which reports them.",
            trust_events=True,
        )
    return None
