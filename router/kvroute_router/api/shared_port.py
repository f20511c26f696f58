"""One port for the processes of `--processes`, and how they divide its connections."""

import socket
from typing import NamedTuple

from kvroute_router.access.shared_counts import SharedCounts

# Counted beside the open requests of the API keys, none of which is empty.
_CONNECTIONS = ""
# Of the other processes' mean. With less, they would take turns at every connection of a burst.
_TOLERATED_FACTOR, _TOLERATED_LEAD = 1.25, 1


class SharedPort(NamedTuple):
    """The listening socket that several processes share, and each one's count of connections."""

    listener: socket.socket
    counts: SharedCounts
    processes: int

    def publish(self, connections: int) -> None:
        self.counts.publish(_CONNECTIONS, connections)

    def exceeds_share(self, connections: int) -> bool:
        """Return whether this process has far more than the others, as the kernel tends to allow."""
        self.publish(connections)
        others = self.counts.in_others(_CONNECTIONS) / (self.processes - 1)
        return connections > _TOLERATED_FACTOR * others + _TOLERATED_LEAD
