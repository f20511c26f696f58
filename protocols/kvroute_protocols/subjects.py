"""The bus's subjects. Only the namespace, escaped, and integers ever go into one."""

from urllib.parse import quote


class Subjects:
    """The subjects of one namespace; with None, patterns that match every namespace."""

    def __init__(self, namespace: str | None) -> None:
        token = "*" if namespace is None else quote(namespace, safe="").replace(".", "%2E")
        self._base = f"kvroute.{token}"
        self.heartbeats = f"{self._base}.heartbeats"
        self.events = f"{self._base}.events"
        # Reports of engines that are down.
        self.sidecars = f"{self._base}.sidecars"
        # Between sidecars: which engines each can follow.
        self.shares = f"{self._base}.shares"
        self.routers = f"{self._base}.routers"
        self.responses = f"{self.routers}.responses"
        # The version of a model that each conversation is on, and the tokens that tenants spend.
        self.versions = f"{self.routers}.versions"
        self.rates = f"{self.routers}.rates"
        # Digests of prompts, for the report of wasted prefill.
        self.sketches = f"{self.routers}.sketches"
        # Between routers too: record look-ups, cordons and policy switches.
        self.operations = f"{self._base}.operations"

    def worker(self, worker_id: int) -> str:
        return f"{self._base}.worker.{worker_id}"

    def router(self, router_id: int) -> str:
        """Token frames."""
        return f"{self._base}.router.{router_id}"

    def router_bulk(self, router_id: int) -> str:
        """Snapshots and files, kept apart so that they cannot crowd out tokens."""
        return f"{self._base}.bulk.{router_id}"
