"""Why an engine's cache is not known exactly, and what would help."""

import msgspec

from kvroute_protocols.engines.events import EventFormat
from kvroute_protocols.engines.facts import RankFacts, RankLoad
from kvroute_worker.sidecar.feed import ATTACHED_WARM, SKIPPED, Feed
from kvroute_worker.sidecar.mirror import Mirror

_SMALL_ERROR = "No setting is wrong, and its stores and evictions are still followed."
_ADD_SIDECARS = "Give it more CPU, or run more sidecars with the same flags: three or more divide the work."


class Inexactness(msgspec.Struct, frozen=True):
    """Why a rank is `approximate`, and what would help. Without a reason, it is exact."""

    reason: str = ""
    remedy: str = ""
    # The events still predict better than remembered placements, which do not see evictions.
    trust_events: bool = False
    has_gap: bool = False

    @property
    def knows_cache(self) -> bool:
        """Whether the events are whole and up to date, so that no other sidecar could know more."""
        return (self.trust_events or not self.reason) and not self.has_gap


def check_feed(
    facts: RankFacts, feed: Feed | None, events: EventFormat | None, *, is_shared: bool
) -> Inexactness | None:
    """Return what keeps the rank's events from arriving, if anything does."""
    if events is None:
        return Inexactness(
            "This kind of server publishes no cache events.",
            "Nothing is wrong: placements are remembered. If --engine has a name for this server, use that.",
        )
    restart = f"Restart the engine with {events.flags}"
    if not facts.prefix_caching:
        return Inexactness("Its prefix caching is off.", f"Turn it on. {restart}")
    if feed is None:
        return Inexactness(
            "It publishes no cache events, or does not say where.",
            f"{restart}. If it has those flags, give their endpoints in --engine-events and --engine-replay.",
        )
    if is_shared:
        return Inexactness(
            f"Another engine on its host also has the event endpoint {feed.source.endpoint}.",
            "Give the address that reaches each of them in --engine-events and --engine-replay.",
        )
    if feed.failure:
        return Inexactness(
            f"Its sidecar cannot read its events ({feed.failure}), and keeps trying.",
            "Look at the sidecar's log. It needs about ten open files for each engine (ulimit -n).",
        )
    if feed.is_catching_up:
        return Inexactness("Its sidecar is still reading its earlier events.", "Wait for that to end.")
    if feed.is_behind:
        return Inexactness("Its sidecar is behind with its events.", _ADD_SIDECARS)
    if not feed.connected:
        return Inexactness(
            f"There is no connection to its event endpoint {feed.source.endpoint}.",
            "Open that port to kvroute, or give the address that reaches it in --engine-events.",
        )
    return None


def check_events(
    feed: Feed, mirror: Mirror, load: RankLoad, events: EventFormat, drops_last_page: bool | None
) -> Inexactness | None:
    """Return what the events that do arrive leave unknown, if anything."""
    if size := mirror.other_page_size:
        return Inexactness(
            f"Its events have {size}-token blocks, unlike its description.", f"Set --block-size {size}."
        )
    # Until a first batch shows its number, only the engine's own count can say that it is empty.
    gap = mirror.gap or (ATTACHED_WARM if not feed.positioned and load.queried_tokens != 0 else "")
    if mirror.ends and mirror.ends.is_hybrid and not mirror.has_read_a_page:
        return Inexactness(
            "Its events show no layers of full attention, so they cannot be tied to prompts.",
            "Nothing is wrong: placements are remembered.",
        )
    if limit := _limit_on_hybrid(mirror):
        return Inexactness(limit, _SMALL_ERROR, trust_events=mirror.has_read_a_page, has_gap=bool(gap))
    if gap:
        remedy = "Each prompt is learned as it is used, and it is exact again once its cache has turned over."
        if gap == SKIPPED:
            remedy += f" {_ADD_SIDECARS}"
        elif feed.replay_is_silent:
            remedy += f" Open its replay endpoint {feed.source.replay_endpoint} to kvroute."
        elif not feed.source.replay_endpoint:
            remedy += f" To prevent this, give it {events.flags}"
        return Inexactness(gap, remedy, trust_events=True, has_gap=True)
    if mirror.host_hides_pages:
        return Inexactness(
            "Its events for host memory name one block of each chunk, so hits there are not predicted.",
            events.host_chunks_remedy,
            trust_events=True,
        )
    if mirror.host_hides_removals:
        return Inexactness(
            "Its host memory reports no removals, so what is stored there is believed for ten minutes.",
            "Run LMCache in a process of its own, which reports them.",
            trust_events=True,
        )
    if drops_last_page is None or (drops_last_page and mirror.is_hybrid):
        return Inexactness(
            "It uses speculative decoding, and does not say which layers compute a hit's last block again, "
            "so a prediction can be off by a block.",
            _SMALL_ERROR,
            trust_events=True,
        )
    return None


def _limit_on_hybrid(mirror: Mirror) -> str:
    """Return why a hybrid model's hits are only estimated, or an empty string if they are exact."""
    if mirror.guesses_ends:
        return (
            "The model has sliding-window or state layers, which its events leave out, so where a hit can "
            "end is an estimate."
        )
    if mirror.ends and mirror.ends.unfollowed:
        return f"It has {mirror.ends.unfollowed}, which are not followed, so a predicted hit is an estimate."
    return ""
