"""The message by which routers warn each other of blocks that an engine may have cached wrongly."""

from kvroute_protocols.cards import Size
from kvroute_protocols.messages import Message


class BlocksDoubted(Message, tag="BlocksDoubted", kw_only=True):
    """What the worker has cached from one block of a prompt onwards may be another request's."""

    worker: int
    # The block's place in its prompt, and its id.
    position: Size
    block: bytes
    # Joins the salt of each prompt that has this block, so that it misses there.
    salt: str
