"""int8 KV: one float32 scale for each vector along the last axis, which is one token's head."""

import torch

_LARGEST = 127


def quantize(values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the int8 data and its scales. A vector of zeros stays zero."""
    values = values.float()
    scales = values.abs().amax(-1) / _LARGEST
    divisors = scales.clamp_min(torch.finfo(torch.float32).tiny).unsqueeze(-1)
    return (values / divisors).round_().to(torch.int8), scales


def dequantize(data: torch.Tensor, scales: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return data.to(dtype).mul_(scales.unsqueeze(-1))
