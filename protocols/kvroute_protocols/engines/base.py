"""What kvroute needs to know of one kind of outside engine."""


class Engine:
    """One kind of outside engine. The defaults assume nothing beyond OpenAI's API."""

    # As in --engine, and on a worker's card.
    name: str
    # As its makers write it.
    title: str
