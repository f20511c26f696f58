"""Gumbel noise from a hash of a key and the token in place of a generator, so that all devices draw alike."""

import torch

# SplitMix64's constants, as int64.
STRIDE, FIRST_MIX, SECOND_MIX = -0x61C8864680B583EB, -0x40A7B892E31B1A47, -0x6B2FB644ECCEEE15


def add_noise(scores: torch.Tensor, keys: torch.Tensor) -> None:
    """Add to each row of scores, in place, the Gumbel noise of its key."""
    bits = keys[:, None] + torch.arange(scores.shape[1], device=scores.device) * STRIDE
    for shift, factor in ((30, FIRST_MIX), (27, SECOND_MIX)):
        bits ^= (bits >> shift).bitwise_and_((1 << 64 - shift) - 1)
        bits *= factor
    # The top 23 bits, as a float32 strictly between 0 and 1.
    uniform = (bits >> 41).float().add_(2**22 + 0.5).div_(2**23)
    scores.sub_(uniform.log_().neg_().log_())
