import pytest
import torch


@pytest.fixture
def where(pytestconfig):
    """The GPU if there is one, or else the CPU's reference. What is tested here lies above the kernels."""
    return torch.device("cuda" if pytestconfig.option.device == "cuda" else "cpu")


@pytest.fixture(autouse=True)
def _fresh_compiler():
    yield
    torch.compiler.reset()
