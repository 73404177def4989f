"""Shape keys and platform names."""

import mlx.core as mx
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from qsabench.base.errors import InputError
from qsabench.tables.keys import decode_key, encode_key, shape_of
from qsabench.tables.platforms import platform_name

NAMES = st.lists(st.sampled_from(["a", "e5", "fc1", "default"]), min_size=1, max_size=3).map("_".join)
VALUES = (
    st.integers(-(2**63), 2**63) | st.floats(allow_nan=False, allow_infinity=False) | st.text("a5F_=%.- é")
)


@pytest.mark.parametrize(
    ("shape", "key"),
    [
        ({"intermediate": 2048, "numtokens": 8}, "intermediate_2048_numtokens_8"),
        ({}, "default"),
        ({"head_dim": 128, "eps": 1e-5, "shift": -1.5}, "head_dim_128_eps_1e-05_shift_-1.5"),
        ({"operator": "fc1", "tokens": 4181}, "operator=fc1_tokens_4181"),
        ({"operator_fc1_tokens": 4181}, "operator_fc1_tokens_4181"),
        ({"kind": "q_proj", "digits": "12"}, "kind=q%5Fproj_digits=12"),
    ],
)
def test_known_keys(shape, key):
    assert encode_key(shape) == key
    assert decode_key(key) == shape


@settings(derandomize=True, database=None, deadline=None, max_examples=200)
@given(st.dictionaries(NAMES, VALUES, max_size=4))
def test_shapes_round_trip(shape):
    assert list(decode_key(encode_key(shape)).items()) == list(shape.items())


def test_other_values_become_numbers_or_text():
    shape = {"a": mx.bfloat16, "b": np.dtype("f2"), "c": True, "d": (64, 8), "e": np.int64(3), "f": 2.0}
    expected = {"a": "bfloat16", "b": "float16", "c": "true", "d": "[64,8]", "e": 3, "f": 2}
    assert shape_of(shape) == decode_key(encode_key(shape)) == expected


@pytest.mark.parametrize("shape", [{"layer_0": 1}, {"a__b": 1}, {"": 1}, {"a": float("nan")}, {"a": print}])
def test_what_cannot_round_trip_is_refused(shape):
    with pytest.raises(InputError, match="table"):
        encode_key(shape)


@pytest.mark.parametrize("key", ["", "rows", "rows_8_", "rows_08", "rows_8_rows_9", "8_rows", "rows_1e+999"])
def test_malformed_keys(key):
    with pytest.raises(InputError):
        decode_key(key)


@pytest.mark.parametrize(
    ("device", "platform"),
    [
        ("NVIDIA H100 80GB HBM3", "nvidia_h100"),
        ("NVIDIA H100 PCIe", "nvidia_h100"),
        ("NVIDIA H200 NVL", "nvidia_h200"),
        ("NVIDIA A100-SXM4-80GB", "nvidia_a100"),
        ("NVIDIA GH200 480GB", "nvidia_gh200_480gb"),
        ("Apple M5 Pro", "apple_m5_pro"),
        ("AMD Instinct MI250X/MI250", "amd_instinct_mi250x_mi250"),
    ],
)
def test_platform_names(device, platform):
    assert platform_name(device) == platform_name(platform) == platform
