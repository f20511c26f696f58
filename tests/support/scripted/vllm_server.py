"""vLLM's own API server, with a script in place of its engine core (the scheduler and the model)."""

import asyncio
import sys
from collections import deque
from types import SimpleNamespace

from script import Script, serve_in_turn
from vllm.entrypoints.launchers.api_server import entry
from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs, FinishReason, async_llm
from vllm.v1.metrics.stats import PrefillStats


class ScriptedCore:
    """Has what AsyncLLM needs of an EngineCoreClient, and gives each request one token in a step."""

    engine_ranks_managed = [0]
    resources = SimpleNamespace(engine_dead=False)

    def __init__(self, vllm_config, **_):
        self._script = Script(vllm_config.model_config.tokenizer)
        self._outputs = {}
        self._has_work = asyncio.Event()

    async def add_request_async(self, request):
        options, outputs = request.sampling_params, deque()
        for token in self._script.continuation(request.prompt_token_ids)[: options.max_tokens]:
            outputs.append(EngineCoreOutput(request.request_id, [token]))
            if token in options.all_stop_token_ids:
                outputs[-1].finish_reason = FinishReason.STOP
                outputs[-1].stop_reason = None if token == options.eos_token_id else token
                break
        else:
            outputs[-1].finish_reason = FinishReason.LENGTH
        outputs[0].prefill_stats = PrefillStats()
        self._outputs[request.request_id] = outputs
        self._has_work.set()

    async def get_output_async(self):
        await self._has_work.wait()
        # vLLM would merge a token with one that the request's handler has not taken yet.
        await asyncio.sleep(0)
        while any(state.queue.output is not None for state in _processor.request_states.values()):
            await asyncio.sleep(0)
        step = [outputs.popleft() for outputs in self._outputs.values()]
        self._outputs = {name: outputs for name, outputs in self._outputs.items() if outputs}
        if not self._outputs:
            self._has_work.clear()
        return EngineCoreOutputs(outputs=step)

    async def abort_requests_async(self, request_ids):
        for name in request_ids:
            self._outputs.pop(name, None)

    async def get_supported_tasks_async(self):
        return ("generate",)

    async def reset_mm_cache_async(self):
        pass

    def get_kv_event_sources(self):
        return {}

    def shutdown(self, timeout=None):
        pass


class _WatchedProcessor(async_llm.OutputProcessor):
    def __init__(self, *arguments, **options):
        global _processor
        super().__init__(*arguments, **options)
        _processor = self


def serve(flags):
    async_llm.OutputProcessor = _WatchedProcessor
    async_llm.EngineCoreClient.make_async_mp_client = ScriptedCore
    sys.argv[1:] = flags
    entry.main()


if __name__ == "__main__":
    serve_in_turn(serve)
