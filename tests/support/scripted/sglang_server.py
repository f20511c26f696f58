"""SGLang's own HTTP server, tokenizer manager and detokenizer, with a script in place of its scheduler."""

import asyncio
from array import array
from types import SimpleNamespace

import msgspec
from script import Script, serve_in_turn
from sglang.srt.entrypoints import engine, http_server
from sglang.srt.managers import io_struct
from sglang.srt.managers.detokenizer_manager import DetokenizerManager
from sglang.srt.managers.incremental_detokenize import build_detokenize_header
from sglang.srt.managers.tokenizer_manager import TokenizerManager
from sglang.srt.server_args import PortArgs, prepare_server_args

_CONTEXT_TOKENS = 2048


class _Detokenizer(DetokenizerManager):
    def init_ipc_channels(self, *_):
        pass


class ScriptedManager(TokenizerManager):
    """Answers what it would send to the scheduler, with one token in each output."""

    def __init__(self, server_args, port_args):
        super().__init__(server_args, port_args)
        self.max_req_len = self.max_req_input_len = _CONTEXT_TOKENS
        self._script = Script(server_args.model_path)
        self._detokenizer = _Detokenizer(server_args, port_args)
        self._writers = set()

    async def get_internal_state(self):
        return [{}]

    async def _async_dispatch_to_scheduler(self, message):
        self._dispatch_to_scheduler(message)

    def _dispatch_to_scheduler(self, message):
        if isinstance(message, io_struct.TokenizedGenerateReqInput):
            self._writers.add(task := asyncio.create_task(self._write(message)))
            task.add_done_callback(self._writers.discard)
        (sent := asyncio.Future()).set_result(None)
        return sent

    async def _write(self, request):
        options, state = request.sampling_params, self.rid_to_state[request.rid]
        tokens = self._script.continuation(request.input_ids)[: options.max_new_tokens]
        stops = {self.tokenizer.eos_token_id, *(options.stop_token_ids or ())}
        for count, token in enumerate(tokens, 1):
            finish = {"type": "length", "length": count} if count == len(tokens) else None
            finish = {"type": "stop", "matched": token} if token in stops else finish
            output = _output(request, token, count, finish)
            await self._handle_batch_output(self._detokenizer.handle_batch_token_id_out(output))
            self.last_receive_tstamp = http_server.time.time()
            if finish:
                return
            # SGLang would merge a token with one that the request's handler has not taken yet.
            while request.stream and state.out_list and not state.abort_sent:
                await asyncio.sleep(0)


def _output(request, token, count, finish):
    header = stats = None
    if count == 1:
        header = build_detokenize_header(
            SimpleNamespace(
                origin_input_ids_unpadded=request.input_ids,
                sampling_params=request.sampling_params,
                http_worker_ipc=None,
            )
        )
        stats = _filled(io_struct.RequestOutputStats, prompt_tokens=len(request.input_ids), cached_tokens=0)
    return _filled(
        io_struct.BatchTokenIDOutput,
        rids=[request.rid],
        finished_reasons=[finish],
        output_ids_flat=array("q", [token]),
        output_ids_offsets=[0, 1],
        detokenize_headers=[header],
        reasoning_tokens=[0],
        completion_tokens=[count],
        request_stats=[stats],
    )


_REQUIRED = {
    kind: dict.fromkeys(field.name for field in msgspec.structs.fields(kind) if field.required)
    for kind in (io_struct.RequestOutputStats, io_struct.BatchTokenIDOutput)
}


def _filled(kind, **fields):
    """Returns a message with None for each required field that is not given."""
    return kind(**_REQUIRED[kind] | fields)


def serve(flags):
    server_args = prepare_server_args(flags)
    server_args.resolve_once()
    server_args.check_server_args()
    engine.publish(server_args, role="tokenizer")
    port_args = PortArgs.init_new(server_args)
    manager, templates = engine.init_tokenizer_manager(server_args, port_args, ScriptedManager)
    facts = {"max_total_num_tokens": 1000 * _CONTEXT_TOKENS, "max_req_input_len": _CONTEXT_TOKENS}
    http_server._setup_and_run_http_server(server_args, manager, templates, port_args, [facts], None)


if __name__ == "__main__":
    serve_in_turn(serve)
