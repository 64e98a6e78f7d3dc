import pytest
import torch


@pytest.fixture(autouse=True)
def fresh_dynamo():
    """Dynamo remembers compiled code by function, and gives up after a few versions of one."""
    torch.compiler.reset()
    torch.manual_seed(0)
    with torch.no_grad():
        yield
