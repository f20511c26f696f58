"""The whole CUDA back end: on a CPU under Triton's interpreter and without graphs, and on a GPU as it is."""

import gc
import logging
import os
import sys
from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from kvroute_protocols.errors import UserError
from kvroute_protocols.messages import Sampling
from kvroute_worker.engines.torch_engine.backends.base import PassLimits, Span
from kvroute_worker.engines.torch_engine.backends.cuda import (
    backend,
    checks,
    compiling,
    kernels,
    long_prefill,
)
from kvroute_worker.engines.torch_engine.backends.plain.backend import PlainBackend
from tests.support.tiny_models import load_reference, make_tiny_model, reference_tokens
from tests.support.torch_driver import Driver, greedy, load_engine

pytestmark = pytest.mark.usefixtures("quick_interpreter")

PROMPTS = [list(range(40, 67)), [7, 8, 9]]
# The interpreter takes milliseconds for each thread block, so these keep the grids small.
FEW_HEADS = {"num_attention_heads": 2, "num_key_value_heads": 1}


def load(folder, device="cpu", **options):
    sizes = {"num_blocks": 32, "max_num_batched_tokens": 12}
    return load_engine(folder, devices=device, torch_backend="cuda", **(sizes | options))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return make_tiny_model(tmp_path_factory.mktemp("model"), **FEW_HEADS)


@pytest.fixture(scope="module")
def engine(folder, device, quick_interpreter):
    engine = load(folder, device)
    assert engine.backend == "cuda" and bool(engine._backend.graphs) == (device == "cuda")
    return engine


async def test_greedy_replies_are_those_of_generate(engine, folder):
    reference, driver = load_reference(folder), Driver(engine, max_num_batched_tokens=12)
    expected = [reference_tokens(reference, prompt, 6) for prompt in PROMPTS]
    assert await driver.generate(PROMPTS, greedy(6)) == expected
    assert await driver.generate(PROMPTS[:1], greedy(2)) == [expected[0][:2]]
    assert driver.sequences[0].cached_tokens == 24


async def test_seeded_draws_and_log_probabilities_are_the_plain_back_ends(engine, folder):
    sampling = Sampling(
        seed=5, top_p=0.9, frequency_penalty=1, max_tokens=5, logprobs=2, prompt_logprobs=True
    )
    ours, plain = Driver(engine), Driver(load_engine(folder))
    assert await ours.generate(PROMPTS[1:], sampling) == await plain.generate(PROMPTS[1:], sampling)
    scores = [
        [entry.logprob for entry in (*results[0].prompt_logprobs, *(each.logprobs for each in results))]
        for results in (ours.results[0], plain.results[0])
    ]
    assert scores[0] == pytest.approx(scores[1], abs=1e-3)


async def test_a_model_with_learned_positions_is_checked_within_them(tmp_path, device):
    folder = make_tiny_model(
        tmp_path, "gpt2", num_attention_heads=1, num_hidden_layers=1, max_position_embeddings=16
    )
    engine = load(folder, device, num_blocks=6, max_num_batched_tokens=6)
    assert engine.backend == "cuda"
    expected = reference_tokens(load_reference(folder), PROMPTS[1], 4)
    assert await Driver(engine).generate(PROMPTS[1:], greedy(4)) == [expected]


class Launches:
    """A kernel whose arguments are changed on the way. If the change returns nothing, nothing runs."""

    def __init__(self, kernel, change):
        self.kernel, self.change = kernel, change

    def __getitem__(self, grid):
        def launch(*arguments, **options):
            if changed := self.change(list(arguments)):
                self.kernel[grid](*changed, **options)

        return launch


def fail(*_, **__):
    raise RuntimeError("at 12:4:") from OSError("Failed to find C compiler.\nAnd more.")


BREAKAGES = {
    "wrong blocks": ("attend", lambda a: [*a[:3], a[3].roll(1), *a[4:]], "attention outputs differ"),
    "wrong scale": ("attend", lambda a: [*a[:11], a[11] * 1.1, *a[12:]], "attention outputs differ"),
    "nothing stored": ("store", lambda a: None, "attention outputs differ"),
    "no noise": ("add_noise", lambda a: None, "random draws differ"),
    "no compiler": ("store", fail, "Failed to find C compiler."),
}


async def assert_falls_back(folder, device, caplog, reason):
    engine = load(folder, device, max_num_batched_tokens=6)
    (line,) = [
        text for name, level, text in caplog.record_tuples if "kvroute" in name and level > logging.INFO
    ]
    assert (engine.backend, engine.runs_ahead) == ("plain", False) and reason in line and "\n" not in line
    expected = [reference_tokens(load_reference(folder), prompt, 3) for prompt in PROMPTS]
    assert await Driver(engine).generate(PROMPTS, greedy(3)) == expected


@pytest.mark.parametrize("breakage", BREAKAGES)
async def test_a_broken_kernel_falls_back(folder, device, caplog, monkeypatch, breakage):
    name, change, reason = BREAKAGES[breakage]
    monkeypatch.setattr(kernels, name, Launches(getattr(kernels, name), change))
    await assert_falls_back(folder, device, caplog, reason)


async def test_a_pass_that_reads_stale_inputs_falls_back(folder, device, caplog, monkeypatch):
    run = backend.CudaBackend._run
    monkeypatch.setattr(
        backend.CudaBackend, "_run", lambda self, *a: (self.inputs["positions"].zero_(), run(self, *a))
    )
    await assert_falls_back(folder, device, caplog, "differ from the plain back end's")


async def test_without_triton_it_falls_back(folder, caplog, monkeypatch):
    monkeypatch.setitem(sys.modules, backend.__name__, None)
    await assert_falls_back(folder, "cpu", caplog, "import")


def test_a_failure_that_takes_the_device_with_it_names_the_way_out(folder, monkeypatch):
    def poison(*_):
        monkeypatch.setattr(PlainBackend, "forward", fail)
        raise RuntimeError("an illegal memory access")

    monkeypatch.setattr(checks, "check_kernels", poison)
    with pytest.raises(UserError, match=r"illegal memory access.*--torch-backend plain"):
        load(folder)


@pytest.mark.parametrize("works", [True, False])
async def test_long_prefills_use_torchs_attention_only_if_it_passes(folder, caplog, monkeypatch, works):
    for name, value in {"SEGMENT_TOKENS": 8, "QUERY_STEP": 8, "MIN_OPERATIONS": 1}.items():
        monkeypatch.setattr(long_prefill, name, value)
    monkeypatch.setattr(checks, "check_kernels", lambda *_: None)
    monkeypatch.setattr(checks, "check_passes", lambda *_: None)
    calls, fused = [], long_prefill._fused

    def spy(*arguments):
        output, lse = calls.append(arguments) or fused(*arguments)
        return output, lse if works else lse * 1.44

    monkeypatch.setattr(long_prefill, "_fused", spy)
    engine = load(folder, max_num_batched_tokens=8)
    calls.clear()
    expected = reference_tokens(load_reference(folder), PROMPTS[0][:16], 1)
    assert await Driver(engine).generate([PROMPTS[0][:16]], greedy(1)) == [expected]
    assert (engine.backend, bool(calls), "slower" not in caplog.text) == ("cuda", works, works)


def test_layers_compile_whole_and_once_and_a_pass_replays_the_graph_of_its_shape(tmp_path, monkeypatch):
    """A graph's stand-in here is the function that it would have recorded."""
    compiled, replayed = [], []
    options = {"fullgraph": True, "backend": lambda graph, _: compiled.append(graph) or graph}
    monkeypatch.setattr(compiling, "with_compiled_layers", partial(compiling.with_compiled_layers, **options))
    recorder = SimpleNamespace(record=lambda run: lambda: replayed.append(run.args[0]) or run())
    monkeypatch.setattr(backend, "GraphRecorder", lambda device: recorder)
    # In float32, a CPU's weights are packed for operators that a GPU never sees.
    folder = make_tiny_model(tmp_path, "llama", **FEW_HEADS)
    plain = load_engine(folder, dtype="float16")._backend
    ours = backend.CudaBackend(plain._model, plain._pool, PassLimits(4, 4))
    ours.record_graphs()
    for spans in [Span([1, 2, 3], 0, [0])], [Span([4], 3, [0]), Span([5], 0, [1])]:
        logits = ours.forward(spans, [(0, 0)])
        torch.testing.assert_close(logits, plain.forward(spans, [(0, 0)]), atol=0.03, rtol=0.03)
    assert (len(compiled), replayed) == (1, [(4, True), (2, False)])


@pytest.mark.parametrize("chosen", [None, "mine"])
def test_compiled_code_is_kept_in_the_users_cache_unless_they_chose_a_folder(tmp_path, monkeypatch, chosen):
    given = {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path / chosen)} if chosen else {}
    monkeypatch.setattr(os, "environ", {"XDG_CACHE_HOME": str(tmp_path)} | given)
    compiling.keep_compiled_code()
    folder = tmp_path / (chosen or "kvroute/compiled")
    assert os.environ["TORCHINDUCTOR_CACHE_DIR"] == str(folder)
    assert os.environ["TRITON_CACHE_DIR"] == str(folder / "triton")


@torch.inference_mode()
def test_with_the_default_limits_the_check_reaches_every_graph(folder):
    plain = load_engine(folder, block_size=16, num_blocks=600)._backend
    ours = backend.CudaBackend(plain._model._replace(context_length=8192), plain._pool, PassLimits(2048, 256))
    trials, shapes = checks._TestSpans(ours), ours.inputs.shapes
    every = [trials.spans(shape, checks.CONTEXT_TOKENS) for shape in shapes]
    assert [ours.inputs.load(spans, [], [0] * len(spans))[0] for spans in every] == shapes
    assert len(shapes) == 24


@pytest.mark.parametrize("fails", [False, True])
def test_no_garbage_is_finalized_while_graphs_are_captured(folder, monkeypatch, fails):
    """A dead kernel's finalizer unloads its module, which invalidates a capture."""
    finalized_in_capture, is_capturing = [], False

    class DeadKernel:
        def __init__(self):
            self.cycle = self

        def __del__(self):
            finalized_in_capture.append(is_capturing)

    def record(run):
        nonlocal is_capturing
        DeadKernel()
        is_capturing = True
        _enough_objects_to_start_a_collection = [[] for _ in range(gc.get_threshold()[0] + 1)]
        is_capturing = False
        return fail() if fails else run

    monkeypatch.setattr(compiling, "with_compiled_layers", lambda module: module)
    monkeypatch.setattr(backend, "GraphRecorder", lambda device: SimpleNamespace(record=record))
    plain = load_engine(folder)._backend
    with pytest.raises(RuntimeError) if fails else nullcontext():
        backend.CudaBackend(plain._model, plain._pool, PassLimits(2, 2)).record_graphs()
    assert gc.isenabled()
    gc.collect()
    assert finalized_in_capture and not any(finalized_in_capture)


def test_the_check_refuses_another_sequences_logits_though_all_share_a_large_offset(folder, monkeypatch):
    plain = load_engine(folder, dtype="bfloat16")._backend
    plain._model.module.lm_head.register_forward_hook(lambda _, __, logits: logits.float() + 50)
    ours = backend.CudaBackend(plain._model, plain._pool, PassLimits(4, 4))
    shapes = [max(shape for shape in ours.inputs.shapes if not shape.mixed)]
    monkeypatch.setattr(ours, "forward", plain.forward)
    checks.check_passes(ours, shapes)
    monkeypatch.setattr(ours, "forward", lambda *work: plain.forward(*work)[[0] * len(work[1])])
    with pytest.raises(checks.DisagreementError, match="logits"):
        checks.check_passes(ours, shapes)
