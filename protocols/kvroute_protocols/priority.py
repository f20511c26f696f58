"""The classes by which the router orders the requests that wait."""

from typing import Literal

PriorityClass = Literal["high", "normal", "batch"]
