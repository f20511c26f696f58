"""Which outside engine has stored each response, and for whom."""

from collections import OrderedDict
from collections.abc import Callable

import msgspec

from kvroute_protocols.peer_messages import ResponseStored

MAX_STORED_RESPONSES = 200_000


class Owner(msgspec.Struct, frozen=True, gc=False):
    worker: int
    tenant: str


class StoredResponses:
    """The least recently used is forgotten first."""

    def __init__(self, tell_peers: Callable[[ResponseStored], None]) -> None:
        self._tell_peers = tell_peers
        self._owners: OrderedDict[str, Owner] = OrderedDict()

    def add(self, response_id: str, worker_id: int, tenant: str) -> None:
        news = ResponseStored(response_id=response_id, worker=worker_id, tenant=tenant)
        self.on_news(news)
        self._tell_peers(news)

    def on_news(self, news: ResponseStored) -> None:
        self._owners[news.response_id] = Owner(news.worker, news.tenant)
        if len(self._owners) > MAX_STORED_RESPONSES:
            self._owners.popitem(last=False)

    def find(self, response_id: str) -> Owner | None:
        if response_id in self._owners:
            self._owners.move_to_end(response_id)
        return self._owners.get(response_id)
