"""The core joined to the bus: who is there, what they hold, and what was sent to them."""
