"""Every parser that is fuzzed, and how many cases of it the ordinary tests run."""

from tests.fuzz import bus, engine_events, server_sent_events, tool_calls, traces, transfer

TARGETS = {
    "bus": (bus.run, 7),
    "engine-events": (engine_events.run, 100),
    "server-sent-events": (server_sent_events.run, 40),
    "transfer": (transfer.run, 30),
    "tool-calls": (tool_calls.run, 60),
    "traces": (traces.run, 100),
}
