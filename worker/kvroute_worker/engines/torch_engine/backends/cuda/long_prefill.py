"""The far context of a long prefill, by torch's fused attention, which can be twice as fast as our kernel.

cuDNN plans each new shape for up to a second. So it gets the context in segments of one length, and queries
padded to a few lengths. Every query sees all of such a segment, so it needs no mask. The kernel does the rest
of the context, and the results are joined by the sums of their exponentials.
"""

import torch

from kvroute_worker.engines.torch_engine.backends.base import Span
from kvroute_worker.memory.pool import Pool

SEGMENT_TOKENS = 8192
QUERY_STEP = 512
# Such a pass runs outside the graphs. With less work in a layer, launching from Python would eat the gain.
MIN_OPERATIONS = 2.5e11


def segment_blocks(block_size: int) -> int:
    return -(-SEGMENT_TOKENS // block_size)


def blocks_to_skip(span: Span, block_size: int, query_width: int) -> int:
    """Return how many leading blocks torch attends to. `query_width` is heads times head size."""
    if len(span.tokens) < QUERY_STEP:
        return 0
    blocks = span.start // block_size // segment_blocks(block_size) * segment_blocks(block_size)
    return blocks if 4 * query_width * len(span.tokens) * blocks * block_size >= MIN_OPERATIONS else 0


def add_segments(
    query: torch.Tensor,
    output: torch.Tensor,
    lse: torch.Tensor,
    pool: Pool,
    layer: int,
    blocks: torch.Tensor,
    scale: float,
) -> None:
    """Add attention over `blocks` to `output` (heads, tokens, head size), given its log-sum-exp `lse`."""
    num_heads, num_tokens, head_size = query.shape
    _, block_size, _, kv_heads, _ = pool.layout.shape
    padded = query.new_zeros(num_heads, num_tokens + -num_tokens % QUERY_STEP, head_size)
    padded[:, :num_tokens] = query
    joined = output.float()
    for segment in torch.split(blocks, segment_blocks(block_size)):
        context = pool.gather(layer, segment, query.dtype)
        keys, values = context.flatten(0, 1).permute(1, 2, 0, 3)[:, None]
        # The heads that share a KV head pose as more of its query positions.
        part, part_lse = _fused(padded.view(1, kv_heads, -1, head_size), keys, values, scale)
        part_lse = part_lse.reshape(num_heads, -1)[:, :num_tokens]
        weight = (part_lse - lse).sigmoid_()[:, :, None]
        joined.lerp_(part.reshape(padded.shape)[:, :num_tokens].float(), weight)
        lse = torch.logaddexp(lse, part_lse)
    output.copy_(joined)


def _fused(
    query: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, scale: float
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return attention and its log-sum-exp, which scaled_dot_product_attention does not give out."""
    aten = torch.ops.aten
    if not query.is_cuda:
        results = aten._scaled_dot_product_flash_attention_for_cpu(query, keys, values, scale=scale)
    elif torch.cuda.get_device_capability(query.device) >= (9, 0):
        results = aten._scaled_dot_product_cudnn_attention(query, keys, values, None, True, scale=scale)
    else:
        results = aten._scaled_dot_product_flash_attention(query, keys, values, scale=scale)
    return results[0], results[1]
