import gc

import pytest

from tests.lossy.toy import QUANTISE, TOY
from tests.models.conftest import llama, write  # noqa: F401


@pytest.fixture
def toy(write):  # noqa: F811
    write("toy.py", TOY)
    write("quantise.py", QUANTISE)
    # As in a worker, so that the collection before each run skips the libraries.
    gc.freeze()
    yield write
    gc.unfreeze()
