"""Faster float32 projections on x86 CPUs, with weights laid out once for oneDNN.

torch's ordinary matrix product rearranges the weights at every call, which is much of a decode step. The two
operators used here are those that torch's own compiler emits.
"""

import platform

import torch

_OPERATORS = ("_reorder_linear_weight", "_linear_pointwise")


class _PackedLinear(torch.nn.Module):
    """A linear layer whose weight is kept in oneDNN's layout."""

    def __init__(self, linear: torch.nn.Linear) -> None:
        super().__init__()
        self.weight = torch.ops.mkldnn._reorder_linear_weight(linear.weight)
        self.bias = linear.bias

    def forward(self, states: torch.Tensor) -> torch.Tensor:
        """Return the projection of `states` by the packed weights."""
        rows = states.reshape(-1, states.shape[-1])
        count = rows.shape[0]
        # oneDNN keeps kernels for each row count it has seen, a gigabyte in all. So show it 8 per doubling.
        if padding := -count % (1 << max(0, count.bit_length() - 4)):
            rows = torch.nn.functional.pad(rows, (0, 0, 0, padding))
        product = torch.ops.mkldnn._linear_pointwise
        output: torch.Tensor = product(rows, self.weight, self.bias, "none", [], "")
        return output[:count].view(*states.shape[:-1], output.shape[1])


def pack_projections(model: torch.nn.Module) -> None:
    """Replace the model's projections with packed ones, where that is available and applies."""
    if platform.machine() != "x86_64" or not all(hasattr(torch.ops.mkldnn, name) for name in _OPERATORS):
        return
    # By name, since some models read the weights of their other linear layers, such as routers, directly.
    for name in [name for name, _ in model.named_modules() if name.endswith(("proj", "lm_head"))]:
        linear = model.get_submodule(name)
        if type(linear) is torch.nn.Linear and linear.weight.is_cpu and linear.weight.dtype == torch.float32:
            model.set_submodule(name, _PackedLinear(linear))
