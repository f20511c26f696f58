"""SGLang's `sitecustomize`. It imports GPU and media packages that text on a CPU never uses."""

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
        pass


sys.meta_path.append(_Importer())

_find_spec = importlib.util.find_spec
# transformers asks before it imports, and must hear that these are missing.
_HIDDEN = _ABSENT - {"torchvision"}
importlib.util.find_spec = lambda name, *rest: None if name in _HIDDEN else _find_spec(name, *rest)
