"""Interfering with chosen messages on the in-memory bus."""

import msgspec


class Tap:
    """`rule(message)` gives the delays of a message's copies, or None to let it pass untouched."""

    def __init__(self, bus, message_type, rule=lambda message: None):
        self.rule = rule
        self.seen = []
        self._bus, self._type, self._next = bus, message_type, bus.faults
        self._held = []
        bus.faults = self._on_publish

    def _on_publish(self, subject, payload):
        try:
            message = msgspec.msgpack.decode(payload[1:], type=self._type)
        except msgspec.ValidationError:
            return (0,) if self._next is None else self._next(subject, payload)
        self.seen.append(message)
        delays = self.rule(message)
        if delays == ():
            self._held.append((subject, payload))
        return (0,) if delays is None else delays

    def stop(self):
        self.rule = lambda message: None

    def deliver_dropped(self):
        self.stop()
        held, self._held = self._held, []
        for subject, payload in held:
            self._bus.publish(subject, payload)


def drop(message):
    return ()


def once(delays, when=lambda message: True):
    """A rule for the first message that `when` picks."""
    left = [delays]
    return lambda message: left.pop() if left and when(message) else None
