import mlx.core as mx
import pytest


@pytest.fixture(autouse=True, scope="module")
def _metal_tests_leave_other_gpus_alone(request):
    """They hold the emulation against exact values, which an NVIDIA GPU would compute in TF32."""
    about_metal = any(word in request.path.name for word in ("metal", "address_spaces", "probe"))
    with mx.stream(mx.cpu if about_metal and not mx.metal.is_available() else mx.default_device()):
        yield
