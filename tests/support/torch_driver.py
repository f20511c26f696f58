"""A torch engine driven by the real scheduler, with no bus in between."""

from kvroute_protocols.blocks import root_id
from kvroute_protocols.messages import Sampling
from kvroute_worker.engines.torch_engine.loading import load_engines
from kvroute_worker.models.model import load_model
from kvroute_worker.scheduling.scheduler import Scheduler, SchedulerConfig
from kvroute_worker.scheduling.sequence import Sequence
from kvroute_worker.settings.torch_engine import TorchSettings


def load_engine(
    model,
    *,
    block_size=4,
    num_blocks=256,
    num_host_blocks=256,
    context_length=None,
    max_num_batched_tokens=8192,
    **settings,
):
    (engine,) = load_engines(
        load_model(str(model), weights=True, context_length=context_length),
        TorchSettings(**({"devices": "cpu", "dtype": "float32"} | settings)),
        num_workers=1,
        block_size=block_size,
        num_blocks=num_blocks,
        num_host_blocks=num_host_blocks,
        max_num_seqs=256,
        max_num_batched_tokens=max_num_batched_tokens,
    )
    return engine


def greedy(max_tokens, **options):
    return Sampling(temperature=0, max_tokens=max_tokens, **options)


class Driver:
    """A fresh scheduler, and so an empty cache, in front of `engine`."""

    def __init__(self, engine, **config):
        defaults = {"block_size": 4, "num_blocks": engine.num_blocks, "context_length": 2048}
        defaults["run_ahead"] = engine.runs_ahead
        self.engine = engine
        self.scheduler = Scheduler(SchedulerConfig(**(defaults | config)))
        self.sequences = []
        # For each sequence of the latest call, what the engine said at each of its tokens.
        self.results = []
        self.swapped_in = 0

    async def generate(self, prompts, sampling, outputs=None):
        """Run the prompts together, resuming after `outputs`. `sampling` is one for all, or one for each."""
        samplings = sampling if isinstance(sampling, list) else [sampling] * len(prompts)
        root = root_id("model", self.scheduler.config.block_size)
        self.sequences = [
            Sequence([*prompt, *output], len(prompt), root, options)
            for prompt, output, options in zip(
                prompts, outputs or [[]] * len(prompts), samplings, strict=True
            )
        ]
        results = {sequence: [] for sequence in self.sequences}
        for sequence in self.sequences:
            await self.engine.admit(sequence)
            self.scheduler.add(sequence)
        while self.scheduler.running or self.scheduler.waiting:
            step = self.scheduler.schedule()
            self.swapped_in += len(step.swap_in)
            sampled = await self.engine.run(step)
            for sequence, result in zip(step.sampling, sampled, strict=True):
                results[sequence].append(result)
            for sequence in self.scheduler.complete(step, sampled):
                self.engine.forget(sequence)
        self.results = list(results.values())
        return [sequence.tokens[sequence.num_prompt_tokens :] for sequence in self.sequences]
