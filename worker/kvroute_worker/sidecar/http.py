"""A sidecar's HTTP client of its engine."""

import asyncio
import errno
import socket

import aiohttp

from kvroute_protocols.engines.probe import NoAnswerError, ProbeError

# Long, since nothing waits for an answer, and a late one is still of use.
TIMEOUT_S = 60.0
MAX_REPLY_BYTES = 32 * 2**20
# Failures to connect that say nothing about the engine.
_OUR_OWN_ERRORS = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.EADDRNOTAVAIL, socket.EAI_AGAIN)


class EngineHttp:
    """The `Http` that a probe is given."""

    def __init__(self, url: str, api_key: str | None) -> None:
        self.answered_at_s = asyncio.get_running_loop().time()
        self.session = aiohttp.ClientSession(
            headers={"authorization": f"Bearer {api_key}"} if api_key else None,
            timeout=aiohttp.ClientTimeout(total=TIMEOUT_S),
            # The engines close idle connections after 5 s, and a request must not cross that on the wire.
            connector=aiohttp.TCPConnector(keepalive_timeout=2.0),
        )
        self._url = url

    async def request(
        self, path: str, body: object = None, headers: dict[str, str] | None = None
    ) -> tuple[int, bytes]:
        """Return the status and body of a GET, or of a POST if there is a body to send."""
        method, content = "GET" if body is None else "POST", bytearray()
        try:
            async with self.session.request(
                method, self._url + path, json=body, headers=headers, allow_redirects=False
            ) as reply:
                async for chunk in reply.content.iter_any():
                    content += chunk
                    if len(content) > MAX_REPLY_BYTES:
                        raise ProbeError(f"{path} is over {MAX_REPLY_BYTES >> 20} MiB")
        except TimeoutError:
            raise NoAnswerError(f"{path} gave no answer in {TIMEOUT_S:g} s") from None
        except aiohttp.ClientResponseError:
            # Its own text would show the request's headers, and with them the key.
            raise ProbeError(f"{path} did not answer in HTTP") from None
        except aiohttp.ClientError as error:
            is_ours = isinstance(error, OSError) and error.errno in _OUR_OWN_ERRORS
            raise (NoAnswerError if is_ours else ProbeError)(str(error) or type(error).__name__) from None
        self.answered_at_s = asyncio.get_running_loop().time()
        return reply.status, bytes(content)
