import pytest

from tests.support.tiny_models import load_reference, make_tiny_model
from tests.support.torch_driver import load_engine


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
