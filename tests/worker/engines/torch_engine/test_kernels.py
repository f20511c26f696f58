"""The Triton kernels against the plain attention: on a CPU under the interpreter, and on a GPU."""

import json
import os
import random
import subprocess
import sys

import pytest
import torch

from kvroute_worker.engines.torch_engine.backends.base import PassLimits, Span
from kvroute_worker.engines.torch_engine.backends.cuda import long_prefill
from kvroute_worker.engines.torch_engine.backends.cuda.attention import GpuProperties, KernelBatch, Tiling
from kvroute_worker.engines.torch_engine.backends.cuda.inputs import PassInputs
from kvroute_worker.engines.torch_engine.backends.plain.attention import PagedBatch
from kvroute_worker.memory.int8 import quantize
from kvroute_worker.memory.pool import BlockLayout, Pool

pytestmark = pytest.mark.usefixtures("quick_interpreter")

# Small, so that a few dozen tokens are several tiles, and split among thread blocks.
SMALL_GPU = GpuProperties(processors=4, shared_bytes=2**15)


def compare(
    device,
    work,
    *,
    heads=(4, 2),
    head_size=16,
    block_size=4,
    window=None,
    int8=False,
    dtype=torch.float32,
    card=SMALL_GPU,
    seed=0,
):
    """Runs (context, new tokens) pairs through both attentions, on pools of their own with equal contents."""
    rng, generator, device = random.Random(seed), torch.Generator().manual_seed(seed), torch.device(device)

    def normal(*shape):
        return torch.randn(shape, generator=generator).to(device, dtype)

    layout = BlockLayout((2, block_size, 2, heads[1], head_size), torch.int8 if int8 else dtype, scaled=int8)
    num_blocks = sum(sum(pair) // block_size + 1 for pair in work) + 2
    ours, plain = Pool(layout, num_blocks, device), Pool(layout, num_blocks, device)
    contents = 2 * normal(num_blocks, *layout.shape)
    if int8:
        ours.data[:], ours.scales[:] = quantize(contents)
    else:
        ours.data[:] = contents
    plain.rows.copy_(ours.rows)
    free = rng.sample(range(num_blocks), num_blocks)
    # In the order of the plain attention's rows.
    work = sorted(work, key=lambda pair: (pair[1] > 1, -sum(pair)))
    spans = [
        Span([0] * new, at, [free.pop() for _ in range((at + new) // block_size + 1)]) for at, new in work
    ]
    for span in spans:
        # What a block's last owner left behind the end must never be read.
        rest = (ours.scales if int8 else ours.data)[span.block_table[-1], :, span.end % block_size :]
        rest.fill_(torch.nan)

    tiling = Tiling(card, heads[0] // heads[1], head_size, dtype)
    rows = sum(new for _, new in work)
    inputs = PassInputs(ours, PassLimits(rows + 3, len(spans) + 1), 2**20, tiling.tile_tokens)
    skips = [long_prefill.blocks_to_skip(span, block_size, heads[0] * head_size) for span in spans]
    shape, skipped = inputs.load(spans, [], skips)
    batch = KernelBatch(inputs, shape, skipped, ours, [None, window], tiling)
    reference = PagedBatch(spans, plain, [None, window], dtype)
    # The second layer, so that a wrong stride between layers shows.
    batch.next_layer, _ = 1, next(reference._layers)
    untouched = ours.rows[free].clone()
    states = [normal(1, shape.tokens, n, head_size).transpose(1, 2) for n in (heads[0], heads[1], heads[1])]
    output = batch.attend(*states, 0.3)[0]
    expected = reference.attend(*(each[:, :, :rows] for each in states), {"scaling": 0.3})[0]

    tolerance = 1e-4 if dtype == torch.float32 else 2e-2
    torch.testing.assert_close(output[:rows], expected, atol=tolerance, rtol=tolerance)
    assert not output[rows:].any() and torch.equal(ours.rows[free], untouched)
    for span in spans:
        for at in range(span.start, span.end):
            slot = span.block_table[at // block_size], 1, at % block_size
            # An exact tie may round either way.
            torch.testing.assert_close(ours.data[slot], plain.data[slot], atol=int(int8), rtol=0)
    return skipped


@pytest.mark.parametrize("seed", range(12))
def test_seeded_batches_agree_with_the_plain_attention(device, seed):
    rng = random.Random(seed)
    work = [(rng.randrange(90), 1) for _ in range(rng.randint(1, 3))]
    work += [(rng.choice([0, rng.randrange(60)]), rng.randint(2, 14)) for _ in range(seed % 3)]
    compare(
        device,
        work,
        heads=[(2, 2), (3, 1), (4, 2), (20, 1)][seed % 4] if seed != 11 else (7, 1),
        head_size=rng.choice([8, 16, 24, 80]),
        block_size=rng.choice([2, 5, 16]),
        window=[None, 7, 33][seed // 2 % 3],
        int8=seed % 5 in (1, 2),
        dtype=torch.float16 if seed in (2, 4, 9) else torch.float32,
        card=SMALL_GPU._replace(processors=rng.choice([1, 4])),
        seed=seed,
    )


@pytest.mark.parametrize(
    "options", [{}, {"int8": True, "card": SMALL_GPU._replace(processors=1)}, {"window": 9}]
)
def test_a_long_prefill_shares_its_context_with_torchs_attention(device, monkeypatch, options):
    for name, value in {"SEGMENT_TOKENS": 22, "QUERY_STEP": 8, "MIN_OPERATIONS": 1}.items():
        monkeypatch.setattr(long_prefill, name, value)
    dtype = torch.float16 if device == "cuda" else torch.float32
    skipped = compare(device, [(60, 1), (55, 11), (24, 8), (40, 3)], heads=(2, 1), dtype=dtype, **options)
    assert [len(each.blocks) for each in skipped] == [12, 6]


@pytest.mark.gpu
@pytest.mark.parametrize("int8", [False, True])
@pytest.mark.parametrize(
    ("heads", "head_size"), [((32, 8), 128), ((9, 3), 64), ((32, 32), 96), ((8, 4), 256)]
)
@pytest.mark.parametrize("window", [None, 1024])
def test_real_sizes_agree_with_the_plain_attention(heads, head_size, window, int8):
    work = [(5000, 1)] * 20 + [(3000, 700), (0, 33)]
    card, sizes = (
        GpuProperties.of(torch.device("cuda")),
        {"heads": heads, "head_size": head_size, "block_size": 16},
    )
    compare("cuda", work, **sizes, window=window, int8=int8, dtype=torch.float16, card=card)


def test_every_kernel_compiles_for_a100_and_h100_and_fits_their_shared_memory(tmp_path):
    environment = {name: text for name, text in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.support.compile_kernels"]
    output = subprocess.check_output(command, env=environment | {"TRITON_CACHE_DIR": str(tmp_path)})
    compiled = [json.loads(line) for line in output.splitlines()]
    kernels = ("store", "attend", "merge", "add_noise")
    assert {(each["sm"], each["kernel"]) for each in compiled} == {
        (sm, k) for sm in (80, 90) for k in kernels
    }
    assert all(each["cubin_bytes"] and each["shared_bytes"] <= each["shared_limit"] for each in compiled)
