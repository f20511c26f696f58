import sys

import pytest

from tests.support.tiny_models import load_reference, make_tiny_model
from tests.support.torch_driver import load_engine

# Triton is made only for Linux.
collect_ignore = [] if sys.platform == "linux" else ["test_kernels.py", "test_cuda_backend.py"]


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    return make_tiny_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def tiny_reference(tiny_folder):
    return load_reference(tiny_folder)


@pytest.fixture(scope="session", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(scope="session")
def tiny_engine(tiny_folder, device):
    engine = load_engine(tiny_folder, devices=device)
    yield engine
    engine.close()


@pytest.fixture(scope="module")
def quick_interpreter():
    """Triton's interpreter patches its language anew at every call within a kernel. Once is enough."""
    from triton.runtime.interpreter import InterpretedFunction

    first_call, called = InterpretedFunction.__call__, set()

    def call(self, *arguments, **options):
        if self in called:
            return self.rewrite()(*arguments, **options)
        called.add(self)
        return first_call(self, *arguments, **options)

    with pytest.MonkeyPatch.context() as patches:
        patches.setattr(InterpretedFunction, "__call__", call)
        yield
