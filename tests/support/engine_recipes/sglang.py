"""Runs before SGLang, which imports GPU and media packages that text on a CPU never uses."""

import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

_ABSENT = {
    *("torchvision", "torchaudio", "torchcodec", "timm", "soundfile"),
    *("sgl_kernel", "openai_harmony", "IPython"),
}


class _Anything(type):
    def __getattr__(cls, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return _Anything(name, (), {})

    def __call__(cls, *arguments, **options):
        return cls


class _Stub(ModuleType):
    __version__ = "0.28.0"

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return _Anything(name, (), {})


class _Importer:
    def find_spec(self, name, path=None, target=None):
        return ModuleSpec(name, self, is_package=True) if name.partition(".")[0] in _ABSENT else None

    def create_module(self, spec):
        return _Stub(spec.name)

    def exec_module(self, module):
        if module.__name__ == "sgl_kernel":
            import torch

            module.library = torch.library.Library("sgl_kernel", "FRAGMENT")
            module.library.define(
                "murmur_hash32_cpu(Tensor seed, Tensor positions, Tensor columns) -> Tensor"
            )
            module.library.impl("murmur_hash32_cpu", _murmur_hash, "CPU")


def _murmur_hash(seed, positions, columns):
    """The one kernel that is missed: a request with a seed draws its noise from MurmurHash3 of these."""
    import numpy as np
    import torch

    def rotated(word, bits):
        return (word << bits) | (word >> (32 - bits))

    seeds, state = seed.numpy()[:, None], np.zeros((1, 1), np.uint32)
    for word in (seeds, seeds >> 32, positions.numpy()[:, None], columns.numpy()[None, :]):
        state = state ^ rotated(word.astype(np.uint32) * 0xCC9E2D51, 15) * 0x1B873593
        state = rotated(state, 13) * 5 + 0xE6546B64
    state ^= 16
    for bits, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
        state = (state ^ (state >> bits)) * factor
    return torch.from_numpy(state)


sys.meta_path.append(_Importer())

_find_spec = importlib.util.find_spec
# transformers asks before it imports, and must hear that these are missing.
_HIDDEN = _ABSENT - {"torchvision"}
importlib.util.find_spec = lambda name, *rest: None if name in _HIDDEN else _find_spec(name, *rest)
