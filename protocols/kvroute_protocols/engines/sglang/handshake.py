"""SGLang's handshake: both servers get the request at once, and meet in a numbered room on the prefill one.

Nothing checks that they have the same prompt. Two prompts in one room give wrong text with the status 200.
"""

import random
from urllib.parse import urlsplit

from kvroute_protocols.apis.base import Api
from kvroute_protocols.apis.body import Body, Json
from kvroute_protocols.apis.chat import CHAT
from kvroute_protocols.apis.completions import COMPLETIONS
from kvroute_protocols.apis.generate import GENERATE
from kvroute_protocols.apis.messages import MESSAGES
from kvroute_protocols.apis.responses import RESPONSES
from kvroute_protocols.cards import WorkerCard
from kvroute_protocols.engines.handshake import BEAM_SEARCH, PROMPT_SCORES, Handshake


class BootstrapHandshake(Handshake):
    """Gives both legs the prefill server's address, and a room that nothing else has."""

    apis = (CHAT, COMPLETIONS, MESSAGES, RESPONSES, GENERATE)
    is_simultaneous = True
    client_headers = rb"x-override-(bootstrap|disagg|routed)-.*"

    def obstacle(self, api: Api, body: Body) -> str:
        scores_from_start = body.is_set("return_logprob") and body.get("logprob_start_len") not in (None, -1)
        if scores_from_start or (body.is_set("echo") and body.is_set("logprobs")):
            return PROMPT_SCORES
        if api.options_in(body).get("beam_width") not in (None, 1):
            return BEAM_SEARCH
        return super().obstacle(api, body)

    def invitation(self, prefill: WorkerCard, rng: random.Random) -> Json:
        """Return the fields that name the prefill server, and a fresh room on it, for both legs."""
        fields = {
            "bootstrap_host": urlsplit(prefill.engine_url).hostname,
            "bootstrap_port": prefill.bootstrap_port,
            # Room 0 is for health checks. A list of prompts takes the next rooms too, within 63 bits.
            "bootstrap_room": 1 + rng.getrandbits(62),
        }
        rank = prefill.data_parallel_rank
        # Otherwise the room's number would choose the rank.
        return fields if rank is None else fields | {"disagg_prefill_dp_rank": rank}

    def lone_leg(self, model: str) -> tuple[str, Json] | None:
        # After a quick restart of a prefill server, a decode server keeps its old ports until some request
        # times out there. An aborted one does not count. A prompt of only token 0 would be refused as empty.
        return COMPLETIONS.path, {"model": model, "prompt": [1], "max_tokens": 1}

    def remove_client_fields(self, body: Body) -> None:
        body.remove([name for name in body.fields if name.startswith(("bootstrap_", "disagg_"))])
