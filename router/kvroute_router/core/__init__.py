"""Index, load, policy and queue. No I/O and no clock: the server and the simulator both drive this."""
