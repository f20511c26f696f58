"""Workers: block accounting, the scheduler and the engines. Internal: import from `kvroute`."""
