import mlx.core as mx
import pytest


@pytest.fixture
def exact_float32():
    """By default an NVIDIA GPU and an M5 round a float32 product's operands to TF32. The CPU never does."""
    with mx.stream(mx.cpu):
        yield
