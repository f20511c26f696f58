"""The Triton kernels. Names that end in `_at` are pointers, and those in capitals are fixed when compiling.

One layer of a block is (token, key or value, KV head, head size); an int8 pool has a scale for each head.
PADDED is the head size rounded up to a power of two. Offsets into the pool take 64 bits.
"""

import triton
import triton.language as tl

# The default until Triton 3.10.
OPTIONS = {"enable_fp_fusion": True}


@triton.jit
def store(
    keys_at,
    values_at,
    pool_at,
    scales_at,
    slots_at,
    key_token_stride,
    key_head_stride,
    value_token_stride,
    value_head_stride,
    block_stride,
    scale_block_stride,
    KV_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    INT8: tl.constexpr,
):
    """Writes one head of one token to its slot in the pool. A negative slot is padding."""
    token, head, d = tl.program_id(0), tl.program_id(1), tl.arange(0, PADDED)
    slot = tl.load(slots_at + token).to(tl.int64)
    if slot >= 0:
        real = d < HEAD_SIZE
        key = tl.load(keys_at + token * key_token_stride + head * key_head_stride + d, mask=real, other=0.0)
        value_at = values_at + token * value_token_stride + head * value_head_stride + d
        value = tl.load(value_at, mask=real, other=0.0)
        block, vector = slot // BLOCK_SIZE, slot % BLOCK_SIZE * (2 * KV_HEADS) + head
        if INT8:
            scale_at = scales_at + block * scale_block_stride + vector
            key, value = _quantize(key, scale_at), _quantize(value, scale_at + KV_HEADS)
        at = pool_at + block * block_stride + vector * HEAD_SIZE + d
        tl.store(at, key, mask=real)
        tl.store(at + KV_HEADS * HEAD_SIZE, value, mask=real)


@triton.jit
def _quantize(vector, scale_at):
    wide = vector.to(tl.float32)
    scale = tl.max(tl.abs(wide)) / 127.0
    tl.store(scale_at, scale)
    return tl.floor(wide / tl.maximum(scale, 1e-30) + 0.5).to(tl.int8)


@triton.jit
def attend(
    queries_at,
    pool_at,
    scales_at,
    tables_at,
    tiles_at,
    output_at,
    lse_at,
    query_token_stride,
    query_head_stride,
    block_stride,
    scale_block_stride,
    softmax_scale,
    KV_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    INT8: tl.constexpr,
    GROUP: tl.constexpr,
    WINDOW: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    SPLITS: tl.constexpr,
):
    """Attention of one tile of queries and one KV head, over one of SPLITS shares of their context.

    A tile is (first row, tokens, first position, start of its block table, keys attended to elsewhere); one
    with no tokens is padding. Beside its output goes the base-2 logarithm of each row's sum of exponentials.
    """
    tile_at, head, split = tiles_at + 5 * tl.program_id(0), tl.program_id(1), tl.program_id(2)
    count = tl.load(tile_at + 1)
    if count == 0:
        return
    first, position, table_at = tl.load(tile_at), tl.load(tile_at + 2), tables_at + tl.load(tile_at + 3)
    # Its rows are (token, query head of this KV head), so that a KV head is read once.
    m, d = tl.arange(0, ROWS), tl.arange(0, PADDED)
    token, query_head = m // GROUP, head * GROUP + m % GROUP
    live = token < count
    row_mask = live[:, None]
    if PADDED != HEAD_SIZE:
        row_mask = row_mask & (d < HEAD_SIZE)[None, :]
    query_at = queries_at + ((first + token) * query_token_stride + query_head * query_head_stride)[:, None]
    q = tl.load(query_at + d[None, :], mask=row_mask, other=0.0)

    begin, end = tl.load(tile_at + 4), position + count
    if WINDOW:
        begin = tl.maximum(position - WINDOW + 1, 0)
    share = tl.cdiv(tl.cdiv(end - begin, KEYS), SPLITS) * KEYS
    # Not minus infinity, so that a row which sees no key gets a weight of zero and no NaN.
    top = tl.full([ROWS], -1e30, tl.float32)
    total, weighted = tl.zeros([ROWS], tl.float32), tl.zeros([ROWS, PADDED], tl.float32)
    for start in range(begin + split * share, tl.minimum(end, begin + (split + 1) * share), KEYS):
        n = start + tl.arange(0, KEYS)
        block = tl.load(table_at + n // BLOCK_SIZE, mask=n < end, other=0).to(tl.int64)
        vector = n % BLOCK_SIZE * (2 * KV_HEADS) + head
        at = pool_at + (block * block_stride + vector * HEAD_SIZE)[:, None] + d[None, :]
        key_mask = (n < end)[:, None]
        if PADDED != HEAD_SIZE:
            key_mask = key_mask & (d < HEAD_SIZE)[None, :]
        k = tl.load(at, mask=key_mask, other=0.0)
        if INT8:
            scale_at = scales_at + block * scale_block_stride + vector
            k = k.to(tl.float32) * tl.load(scale_at, mask=n < end, other=0.0)[:, None]
        # Without "ieee", float32 would be cut to TF32. The factor is log2(e).
        scores = tl.dot(q, tl.trans(k.to(q.dtype)), input_precision="ieee") * (softmax_scale * 1.44269504)
        seen = n[None, :] <= (position + token)[:, None]
        if WINDOW:
            seen = seen & (n[None, :] > (position + token - WINDOW)[:, None])
        scores = tl.where(seen, scores, float("-inf"))
        higher = tl.maximum(top, tl.max(scores, 1))
        p, fade = tl.exp2(scores - higher[:, None]), tl.exp2(top - higher)
        v = tl.load(at + KV_HEADS * HEAD_SIZE, mask=key_mask, other=0.0)
        if INT8:
            v = v.to(tl.float32) * tl.load(scale_at + KV_HEADS, mask=n < end, other=0.0)[:, None]
        weighted = tl.dot(p.to(q.dtype), v.to(q.dtype), weighted * fade[:, None], input_precision="ieee")
        total, top = total * fade + tl.sum(p, 1), higher

    row = ((first + token) * (KV_HEADS * GROUP) + query_head) * SPLITS + split
    total = tl.maximum(total, 1e-30)
    tl.store(output_at + row[:, None] * HEAD_SIZE + d[None, :], weighted / total[:, None], mask=row_mask)
    tl.store(lse_at + row, top + tl.log2(total), mask=live)


@triton.jit
def merge(
    parts_at,
    lse_at,
    output_at,
    bounds_at,
    HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    SPLITS: tl.constexpr,
):
    """Joins the shares of one head of one token, if the token is within the bounds."""
    if (tl.program_id(0) >= tl.load(bounds_at)) & (tl.program_id(0) < tl.load(bounds_at + 1)):
        row = tl.program_id(0) * HEADS + tl.program_id(1)
        shares, d = row * SPLITS + tl.arange(0, SPLITS), tl.arange(0, PADDED)
        lse, real = tl.load(lse_at + shares), d < HEAD_SIZE
        weights = tl.exp2(lse - tl.max(lse))
        parts = tl.load(parts_at + shares[:, None] * HEAD_SIZE + d[None, :], mask=real[None, :], other=0.0)
        merged = tl.sum(parts * weights[:, None], 0) / tl.sum(weights)
        tl.store(output_at + row * HEAD_SIZE + d, merged, mask=real)


@triton.jit
def add_noise(
    scores_at,
    keys_at,
    width,
    STRIDE: tl.constexpr,
    FIRST_MIX: tl.constexpr,
    SECOND_MIX: tl.constexpr,
    TOKENS: tl.constexpr,
):
    """Add the plain back end's noise in one pass over the scores, where that back end takes a dozen."""
    row, token = tl.program_id(0), tl.program_id(1) * TOKENS + tl.arange(0, TOKENS)
    bits = tl.load(keys_at + row) + token.to(tl.int64) * STRIDE
    bits = (bits ^ ((bits >> 30) & (2**34 - 1))) * FIRST_MIX
    bits = (bits ^ ((bits >> 27) & (2**37 - 1))) * SECOND_MIX
    uniform = ((bits >> 41).to(tl.float32) + (2**22 + 0.5)) * (1 / 2**23)
    at = scores_at + row.to(tl.int64) * width + token
    tl.store(at, tl.load(at, mask=token < width, other=0.0) - tl.log(-tl.log(uniform)), mask=token < width)
