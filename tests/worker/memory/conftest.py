import pytest
import torch


@pytest.fixture(autouse=True, params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    """Every test runs with ordinary memory as the device, and under the gpu marker with CUDA."""
    if request.param == "cpu":
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    else:
        assert torch.cuda.is_available(), "The gpu tests need a CUDA device."
    return request.param
