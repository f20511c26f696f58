"""Sums the wasted tokens of the last minutes, and words them as findings."""

from typing import NamedTuple

import msgspec

from kvroute_router.observe.waste.repeats import Kind

WINDOW_S, _BUCKET_S = 600, 60
# For each minute: of tenants and models, and of findings.
MAX_ENTRIES = 1024
MAX_FINDINGS = 64
# Less is chance, or not worth changing a client for. Either share will do: of its own prefill, or of all.
_MIN_REQUESTS, _MIN_OWN_SHARE, _MIN_SHARE = 2, 0.15, 0.05
_NEAR_START_BYTES = 200

# A tenant and a model.
Owner = tuple[str, str]


class Cause(NamedTuple):
    """What differs between two prompts, and where in the request."""

    kind: Kind
    place: str
    # How far into the place it is, and as a share of the place's size.
    offset_bytes: int = 0
    position: float = 0.0


class Finding(msgspec.Struct, kw_only=True):
    """One thing that a tenant could change in its prompts for one model."""

    tenant: str
    model: str
    place: str
    kind: Kind
    # The prefill that the change would have saved, and its share of all the prefill in the window.
    tokens: int
    share: float
    requests: int
    # The id of the last such request, and how long ago it ended.
    example: str
    last_seen_s: float
    advice: str


class WasteReport(msgspec.Struct, kw_only=True):
    """The reply of `GET /admin/waste`."""

    # The largest first.
    findings: list[Finding] = []
    window_s: int = WINDOW_S
    prefilled_tokens: int = 0


class Waste(msgspec.Struct, kw_only=True):
    """The sum of requests that have the same first cause, with the details of the last one."""

    tokens: int
    requests: int = 1
    causes: tuple[Cause, ...]
    example: str
    seen_at_s: float

    def __add__(self, other: "Waste") -> "Waste":
        last = other if other.seen_at_s >= self.seen_at_s else self
        tokens, requests = self.tokens + other.tokens, self.requests + other.requests
        return msgspec.structs.replace(last, tokens=tokens, requests=requests)


class Prefill(msgspec.Struct):
    """One tenant's uncached tokens: all, those of prompts that might be wasteful, and those examined."""

    tokens: int = 0
    suspect: int = 0
    examined: int = 0


class _Minute(msgspec.Struct):
    """The prefill and the waste of one minute."""

    prefilled_tokens: int = 0
    prefills: dict[Owner, Prefill] = {}
    wastes: dict[tuple[Owner, Kind, str], Waste] = {}


class WasteTally:
    """One process's sums for each minute of the window."""

    def __init__(self) -> None:
        self._minutes: dict[int, _Minute] = {}

    def add_prefill(self, owner: Owner, tokens: int, now: float) -> Prefill:
        """Count a request's uncached tokens, and return its owner's sums for this minute."""
        minute = self._minute(now)
        minute.prefilled_tokens += tokens
        if (prefill := minute.prefills.get(owner)) is None:
            prefill = Prefill()
            if len(minute.prefills) < MAX_ENTRIES:
                minute.prefills[owner] = prefill
        prefill.tokens += tokens
        return prefill

    def add_waste(self, owner: Owner, waste: Waste, now: float) -> None:
        minute, (kind, place, *_) = self._minute(now), waste.causes[0]
        # A history is rewritten at another message in each turn.
        key = owner, kind, "" if kind == "rewritten_history" else place
        if key in minute.wastes:
            minute.wastes[key] += waste
        elif owner in minute.prefills and len(minute.wastes) < MAX_ENTRIES:
            minute.wastes[key] = waste

    def minutes(self, now: float) -> list[_Minute]:
        return [each for number, each in self._minutes.items() if _is_in_window(number, now)]

    def _minute(self, now: float) -> _Minute:
        if (number := int(now // _BUCKET_S)) not in self._minutes:
            self._minutes = {n: each for n, each in self._minutes.items() if _is_in_window(n, now)}
            self._minutes[number] = _Minute()
        return self._minutes[number]


def _is_in_window(number: int, now: float) -> bool:
    return number > (now - WINDOW_S) // _BUCKET_S


def build_report(tallies: list[WasteTally], now: float) -> WasteReport:
    """Join the tallies of a router's processes, whose loops all read one clock."""
    minutes = [minute for tally in tallies for minute in tally.minutes(now)]
    total = sum(minute.prefilled_tokens for minute in minutes)
    wastes: dict[tuple[Owner, Kind, str], Waste] = {}
    for key, waste in (item for minute in minutes for item in minute.wastes.items()):
        wastes[key] = wastes[key] + waste if key in wastes else waste
    findings = []
    for (owner, *_), waste in wastes.items():
        prefills = [minute.prefills[owner] for minute in minutes if owner in minute.prefills]
        # The prompts that the budget left unexamined are taken to be like the others.
        scale = sum(each.suspect for each in prefills) / sum(each.examined for each in prefills)
        tokens = round(waste.tokens * scale)
        least = min(_MIN_OWN_SHARE * sum(each.tokens for each in prefills), _MIN_SHARE * total)
        if waste.requests >= _MIN_REQUESTS and tokens >= least:
            findings.append(
                Finding(
                    tenant=owner[0],
                    model=owner[1],
                    place=waste.causes[0].place,
                    kind=waste.causes[0].kind,
                    tokens=tokens,
                    share=round(min(1.0, tokens / total), 4),
                    requests=round(waste.requests * scale),
                    example=waste.example,
                    last_seen_s=round(max(0.0, now - waste.seen_at_s), 1),
                    advice=advice_for(waste.causes),
                )
            )
    findings.sort(key=lambda each: -each.tokens)
    return WasteReport(findings=findings[:MAX_FINDINGS], prefilled_tokens=total)


def advice_for(causes: tuple[Cause, ...]) -> str:
    """Return what differs and what to change, in sentences."""
    return " The saving needs another change too. ".join(map(_advice_on, causes))


def _advice_on(cause: Cause) -> str:
    """Return what to change in the prompts, and where, to end this cause of waste."""
    place = cause.place if cause.place.endswith("]") else f'the field "{cause.place}"'
    if cause.offset_bytes <= _NEAR_START_BYTES and cause.position < 0.5:
        where = f"near the start of {place}"
    else:
        where = f"about {cause.position:.0%} of the way through {place}"
    match cause.kind:
        case "changing_value":
            return (
                f"Something {where} changes between requests, such as a time or an id, so what follows it is "
                "computed again. Remove it, or move it to the end of the prompt."
            )
        case "reordered" if cause.place == "tools":
            return (
                "The tools, or the keys within them, come in a changing order. "
                "Sort them, and send them the same way each time."
            )
        case "reordered":
            return f"The same passages come in a changing order, from {where}. Keep them in one order."
        case "changed_tools":
            return (
                "A tool is added, dropped or reworded between requests that are otherwise alike. "
                "Send the same tools each time, with no changing value in them."
            )
    return (
        f"Earlier turns are dropped or rewritten, last in {place}, so the later ones are computed "
        "again. Only append to a conversation, and shorten it seldom and by much."
    )
