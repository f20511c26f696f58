"""Sends work to one of our workers without the part of its prompt that the worker already has."""

from kvroute_protocols.blocks import TOKEN_BYTES
from kvroute_protocols.messages import Generate, SamePrompt
from kvroute_router.fleet.dispatch import Dispatch, Listener
from kvroute_router.fleet.member import Member
from kvroute_router.pipeline.request.token_request import TokenRequest


def send_work(
    dispatch: Dispatch,
    member: Member,
    request: TokenRequest,
    work: Generate,
    listener: Listener,
    *,
    is_whole: bool,
) -> int:
    """Start an attempt, and return its number. Unless `is_whole`, its prompt may refer to an earlier one."""
    prompt, turns, least = work.prompt, request.turns, member.heartbeat.min_kept_tokens
    shared = request.shared if prompt == request.prompt else None
    earlier = shared.attempts.get(member.id) if shared and not is_whole else None
    if earlier is not None and dispatch.is_live(member, earlier):
        # Another choice has brought it there.
        work.prompt, work.same_prompt = b"", SamePrompt(attempt=earlier, num_tokens=request.num_prompt_tokens)
        attempt = dispatch.start(member, work, listener)
    elif turns is None or least is None or len(prompt) < least * TOKEN_BYTES:
        attempt = dispatch.start(member, work, listener)
    else:
        work.keeps_prompt = True
        match = turns.find(scope := (member.id, member.heartbeat.epoch, request.salt), prompt)
        # Sending the work again, if the worker has forgotten the last turn, would need another grant too.
        if match.is_continued and not is_whole and work.pull is None:
            num_tokens = match.length // TOKEN_BYTES
            work.prompt = prompt[num_tokens * TOKEN_BYTES :]
            work.prompt_beginning = SamePrompt(attempt=match.value, num_tokens=num_tokens)
        attempt = dispatch.start(member, work, listener)
        turns.keep(scope, prompt, attempt, len(prompt), match)
    if shared:
        shared.attempts[member.id] = attempt
    return attempt
