"""What is particular to vLLM's cache events."""

from kvroute_protocols.engines.events import EventFormat


class VllmEvents(EventFormat):
    """vLLM defined the format, so the base class reads its events as they are."""

    # vLLM dials a concrete address. With port 0 it listens on the node's own address alone, and says where.
    flags = (
        "--enable-prefix-caching --kv-events-config "
        '\'{"enable_kv_cache_events":true,"publisher":"zmq","endpoint":"tcp://*:0",'
        '"replay_endpoint":"tcp://*:0"}\' and its private address in VLLM_HOST_IP'
    )
    host_chunks_remedy = (
        'Restart vLLM with "self_describing_kv_events":true in its kv_connector_extra_config.'
    )
    hybrid_remedy = "For sliding windows, restart vLLM with --disable-hybrid-kv-cache-manager."
