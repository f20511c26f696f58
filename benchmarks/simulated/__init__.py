"""How well requests are placed and admitted, measured in the simulator."""
