"""A worker's address, which is written dyn://namespace.component.endpoint as in NVIDIA Dynamo."""

import re
from typing import NamedTuple

SCHEME = "dyn://"


class Address(NamedTuple):
    """The namespace, component and endpoint under which a worker is known."""

    namespace: str
    # None leaves it to the worker's role.
    component: str | None = None
    endpoint: str = "generate"

    @classmethod
    def parse(cls, text: str) -> "Address":
        """Read an address as Dynamo does, with its default names for the parts that are missing."""
        parts = [part for part in re.split(r"[./]", text.removeprefix(SCHEME).strip()) if part]
        if len(parts) < 2:
            return cls("NS", parts[0] if parts else "C", "E")
        if len(parts[0]) > 128:
            raise ValueError(f"The namespace in {text!r} must be text of 1 to 128 characters.")
        return cls(parts[0], parts[1], "_".join(parts[2:]) or "E")
