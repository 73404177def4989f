"""Damaged, lying and oversized files give a message, at once and in little memory."""

import contextlib
import io
import os
import pickle
import struct
import tracemalloc
import zipfile

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from qsabench import InputError, load_capture, save_capture
from qsabench.capture import layout, stored
from qsabench.capture.recipe import FORMAT, Recipe
from tests.capture.files import entry, npy_bytes, safetensors_bytes, tensors, zip_bytes

LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12\n"
HUGE = (100_000, 100, 128)


def refusal(path, *names):
    """The message, which must name the file and take under 2 MiB to reach."""
    tracemalloc.start()
    try:
        with pytest.raises(InputError) as raised:
            capture = load_capture(path)
            for name in names:
                capture[name]
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 2**21
    assert path.name in str(raised.value)
    assert len(str(raised.value)) < 600
    return str(raised.value)


def with_claimed_size(data, size):
    """A one-member archive whose directory gives another unpacked size."""
    at = data.rindex(b"PK\x01\x02") + 24
    return data[:at] + struct.pack("<I", size) + data[at + 4 :]


DAMAGED = {
    "empty": (b"", "is empty"),
    "LFS pointer": (LFS, "git lfs pull"),
    "a web page": (b"<!doctype html><title>Sign in</title>", "is not a capture"),
    "one array": (npy_bytes((1,), bytes(4)), "Name its folder"),
    "long header": (struct.pack("<Q", 2**60) + b"{}", "is not a capture"),
    "cut header": (safetensors_bytes({"q": entry([1], 0, 4)})[:20], "invalid header length"),
    "bad JSON": (safetensors_bytes(b"{nope}"), "invalid JSON"),
    "deep JSON": (safetensors_bytes(b'{"q":' + b"[" * 100_000), "invalid JSON"),
    "cut data": (safetensors_bytes({"q": entry([4], 0, 16)}, bytes(8)), "file not fully covered"),
    "large shape": (safetensors_bytes({"q": entry(HUGE, 0, 16)}, bytes(16)), "invalid shape"),
    "small shape": (safetensors_bytes({"q": entry([2], 0, 16)}, bytes(16)), "invalid shape"),
    "negative shape": (safetensors_bytes({"q": entry([-2, -2], 0, 16)}, bytes(16)), "integer `-2`"),
    "backward offsets": (safetensors_bytes({"q": entry([0], 8, 0)}, bytes(8)), "invalid offset"),
    "endless offset": (safetensors_bytes({"q": entry([1], 0, 10**4300 - 1)}), "out of range"),
    "empty but vast": (safetensors_bytes({"q": entry([0, 2**30, 2**30], 0, 0)}), "limit of 64 GiB"),
    "cut npz": (zip_bytes({"q.npy": npy_bytes((4,), bytes(16))})[:-30], "truncated or damaged"),
    "lying npz": (zip_bytes({"q.npy": npy_bytes(HUGE)}), "needs 5,120,000,000 bytes"),
    "lying zip directory": (
        with_claimed_size(
            zip_bytes({"q.npy": npy_bytes((10**9,), bytes(10**5))}, zipfile.ZIP_DEFLATED), 2**32 - 2
        ),
        "needs 4,000,000,000 bytes",
    ),
    "long npy header": (zip_bytes({"q.npy": b"\x93NUMPY\x02\x00\xff\xff\xff\xff{"}), "header cannot be read"),
    "bzip2": (zip_bytes({"q.npy": npy_bytes((2**20,), bytes(2**22))}, zipfile.ZIP_BZIP2), "np.savez"),
}


@pytest.mark.parametrize("case", DAMAGED)
def test_a_damaged_file_is_refused_when_it_is_opened(tmp_path, case):
    data, words = DAMAGED[case]
    (path := tmp_path / "c.safetensors").write_bytes(data)
    assert words in refusal(path)


@pytest.mark.parametrize(("data", "words"), [(LFS, "git lfs pull"), (npy_bytes(HUGE), "needs 5,120,000,000")])
def test_a_folders_bad_file_is_named(tmp_path, data, words):
    (tmp_path / "q.npy").write_bytes(data)
    message = refusal(tmp_path)
    assert "q.npy" in message and words in message


def test_what_is_not_a_file_is_refused_without_waiting(tmp_path):
    assert "no such capture" in refusal(tmp_path / "synthetic")
    assert "without .npy files" in refusal(tmp_path)
    os.mkfifo(tmp_path / "q.npy")
    assert "not a regular file" in refusal(tmp_path / "q.npy")
    assert "not a regular file" in refusal(tmp_path)


def test_a_flipped_bit_in_an_npz_is_found(tmp_path):
    data = bytearray(zip_bytes({"x.npy": npy_bytes((2**14,), bytes(2**16))}))
    data[2**15] ^= 1
    (path := tmp_path / "c.npz").write_bytes(data)
    assert "CRC" in refusal(path, "x")


def test_a_file_that_shrinks_after_it_is_opened(tmp_path):
    save_capture(path := tmp_path / "c", {"x": np.ones(100)})
    capture = load_capture(path)
    os.truncate(path, path.stat().st_size - 1)
    with pytest.raises(InputError, match="tensor 'x' is truncated"):
        capture["x"]


def test_the_size_limits_hold_for_files_that_really_are_that_large(tmp_path):
    size = (stored.LARGEST_TENSOR_GIB + 1) * 2**30
    (path := tmp_path / "sparse").write_bytes(
        safetensors_bytes({"q": entry([size // 2**12, 2**10], 0, size)})
    )
    os.truncate(path, path.stat().st_size + size)
    assert "limit of 64 GiB" in refusal(path)

    size = stored.LARGEST_HEADER_MIB * 2**20 + 1
    path.write_bytes(struct.pack("<Q", size) + b"{")
    os.truncate(path, size + 8)
    assert "limit of 16 MiB" in refusal(path)

    with path.open("wb") as file:
        file.write(b"PK")
        file.seek(size)
        file.write(struct.pack("<4s4H2LH", b"PK\x05\x06", 0, 0, 1, 1, size, 0, 0))
    assert "limit of 16 MiB" in refusal(path)


def test_the_count_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(stored, "MOST_TENSORS", 2)
    arrays = {name: np.ones(1) for name in "abc"}
    save_capture(tmp_path / "c.safetensors", arrays)
    np.savez(tmp_path / "c.npz", **arrays)
    for name, x in arrays.items():
        np.save(tmp_path / name, x)
    for path in (tmp_path / "c.safetensors", tmp_path / "c.npz", tmp_path):
        assert "limit of 2 tensors" in refusal(path)


def test_an_archives_directory_is_read_once_however_many_tensors_it_has(tmp_path, monkeypatch):
    np.savez(tmp_path / "c.npz", **tensors())
    opened, original = [], zipfile.ZipFile
    monkeypatch.setattr(zipfile, "ZipFile", lambda file: opened.append(file) or original(file))
    assert len(load_capture(tmp_path / "c.npz").keys()) == len(tensors())
    assert len(opened) == 1


class MakesFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize("kind", ["pickle", "torch", "npz", "folder"])
def test_nothing_is_unpickled(tmp_path, kind):
    marker, path = tmp_path / "ran", tmp_path / "c.npz"
    payload = MakesFolder(marker)
    if kind == "pickle":
        path.write_bytes(pickle.dumps({"q": payload}))
    elif kind == "torch":
        pytest.importorskip("torch").save({"q": payload}, path)
    elif kind == "npz":
        np.savez(path, q=np.array([payload]))
    else:
        path.mkdir()
        np.save(path / "q.npy", np.array([payload]))
    with pytest.raises(InputError, match="never unpickles"):
        load_capture(path)["q"]
    assert not marker.exists()


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("fuzz") / "c"


def use_all_of(path, data):
    """Anything but a value or an InputError fails the test."""
    path.write_bytes(data)
    try:
        capture = load_capture(path)
    except InputError as error:
        assert path.name in str(error)
        return
    for name in capture:
        with contextlib.suppress(InputError):
            assert capture[name].shape == capture.shape(name)
    with contextlib.suppress(InputError):
        capture.preparation()
        assert capture.scale is not None
    for linear in layout.LINEARS:
        with contextlib.suppress(InputError):
            assert capture.weight(linear).shape == capture.weight_shape(linear)


def small_files():
    arrays = {name: np.ones((2, 1, 2), np.float32) for name in "qkv"}
    for save in (np.savez, np.savez_compressed):
        save(stream := io.BytesIO(), **arrays)
        yield stream.getvalue()
    header = {name: entry([2, 1, 2], 16 * i, 16 * i + 16) for i, name in enumerate("qkv")}
    yield safetensors_bytes({"__metadata__": Recipe(rope_base=100).to_metadata(), **header}, bytes(48))


@pytest.mark.parametrize("data", list(small_files()), ids=["npz", "compressed npz", "safetensors"])
@settings(max_examples=200)
@given(
    edits=st.lists(st.tuples(st.integers(0, 1000), st.integers(0, 255)), max_size=3),
    end=st.none() | st.integers(0, 1000),
)
def test_any_damage_gives_a_value_or_a_message(scratch, data, edits, end):
    changed = bytearray(data)
    for at, byte in edits:
        changed[at % len(changed)] = byte
    use_all_of(scratch, changed[:end])


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=4), inner, max_size=3),
    max_leaves=5,
)
NAMES = st.sampled_from([*layout.STANDARD, "x", "Q", "", "\ud800"])
SHAPES = st.lists(st.sampled_from([1, 2, 4, 3, 0]), max_size=5)
CODES = {"F32": 4, "BF16": 2, "F16": 2, "F64": 8, "C64": 8, "BOOL": 1, "I64": 8, "U8": 1, "F8_E4M3": 1}
SETTINGS = st.dictionaries(
    st.sampled_from(list(Recipe.model_fields)),
    st.sampled_from(["2", "4", "0", "-1", "1e300", "true", "heads", "interleaved", "offset", "float16"]),
    max_size=2,
)


@settings(max_examples=200)
@given(st.dictionaries(NAMES, st.tuples(SHAPES, st.sampled_from(list(CODES))), max_size=4), SETTINGS)
def test_any_tensors_and_settings_give_a_value_or_a_message(scratch, found, metadata):
    found = dict.fromkeys("qkv", ([4, 2, 4], "F32")) | found
    header, size = {}, 0
    for name, (shape, code) in found.items():
        header[name] = entry(shape, size, size := size + int(np.prod(shape)) * CODES[code], code)
    use_all_of(
        scratch, safetensors_bytes({"__metadata__": {"format": FORMAT, **metadata}, **header}, bytes(size))
    )


@given(
    JSON | st.builds(entry, JSON | SHAPES, JSON, JSON, JSON | st.just("F32")),
    JSON
    | st.dictionaries(st.sampled_from(list(Recipe.model_fields)), JSON).map(lambda d: d | {"format": FORMAT}),
)
def test_any_header_gives_a_value_or_a_message(scratch, tensor, metadata):
    use_all_of(scratch, safetensors_bytes({"q": tensor}, bytes(64)))
    use_all_of(scratch, safetensors_bytes({"__metadata__": metadata}))


@given(
    NAMES.filter(str.isascii),
    SHAPES.map(tuple) | JSON,
    st.sampled_from(["<f4", ">f2", "<f16", "V2", "V0", "O", "?", ">c8", "<M8[s]", "2f4", [("a", "O")]])
    | JSON,
    st.booleans(),
)
def test_any_npy_header_gives_a_value_or_a_message(scratch, name, shape, descr, fortran):
    use_all_of(scratch, zip_bytes({f"{name}.npy": npy_bytes(shape, bytes(2**13), descr, fortran)}))
