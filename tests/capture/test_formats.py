"""Files as people have them: each reads as the clean one does."""

import hashlib
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest

from qsabench import InputError, load_capture, save_capture
from qsabench.arrays import dtype_name
from tests.capture.files import entry, safetensors_bytes, tensors

CLEAN = tensors()


def each(change, names=CLEAN):
    return {name: change(x) if name in names else x for name, x in CLEAN.items()}


def raw_bfloat16(x):
    return (x.view(np.uint32) >> 16).astype(np.uint16).view("V2")


def npz(arrays, save=np.savez):
    def write(path):
        with path.open("wb") as file:
            save(file, **arrays)

    return write


def folder(arrays):
    def write(path):
        path.mkdir()
        (path / "._q.npy").write_bytes(b"what macOS leaves on a shared drive")
        (path / "notes.txt").write_text("not a tensor")
        for name, x in arrays.items():
            np.save(path / f"{name}.npy", x)

    return write


def from_mlx(dtype, metadata=None):
    def write(path):
        with path.open("wb") as file:
            mx.save_safetensors(file, each(lambda x: mx.array(x).astype(dtype)), metadata)

    return write


def from_torch(dtype):
    def write(path):
        torch = pytest.importorskip("torch")
        arrays = each(lambda x: torch.from_numpy(x).to(getattr(torch, dtype)))
        arrays["unused"] = torch.zeros(4, dtype=torch.float8_e4m3fn)
        pytest.importorskip("safetensors.torch").save_file(arrays, path, {"format": "pt", "causal": "maybe"})

    return write


def mlx_npz(path):
    with path.open("wb") as file:
        mx.savez(file, **each(lambda x: mx.array(x).astype(mx.bfloat16)))


FORMS = {
    "ours": (lambda path: save_capture(path, CLEAN), "float32"),
    "MLX safetensors": (from_mlx(mx.bfloat16), "bfloat16"),
    "MLX safetensors with its metadata": (from_mlx(mx.float16, {"format": "mlx"}), "float16"),
    "torch bfloat16": (from_torch("bfloat16"), "bfloat16"),
    "torch float64": (from_torch("float64"), "float32"),
    "npz": (npz(CLEAN), "float32"),
    "compressed npz": (npz(CLEAN, np.savez_compressed), "float32"),
    "MLX npz": (mlx_npz, "bfloat16"),
    "folder": (folder(CLEAN), "float32"),
    "V2": (npz(each(raw_bfloat16)), "bfloat16"),
    "V2 in Fortran order": (folder(each(lambda x: np.asfortranarray(raw_bfloat16(x)))), "bfloat16"),
    "float64": (npz(each(np.float64)), "float32"),
    "big-endian": (npz(each(lambda x: x.astype(">f4"))), "float32"),
    "Fortran order": (npz(each(np.asfortranarray), np.savez_compressed), "float32"),
    "batch axis": (
        npz({n: (x.swapaxes(0, 1) if x.ndim == 3 else x)[None] for n, x in CLEAN.items()}),
        "float32",
    ),
    "upper case": (npz({name.upper(): x for name, x in CLEAN.items()}), "float32"),
}


def assert_clean(capture, dtype="float32"):
    for name, expected in CLEAN.items():
        assert (capture.shape(name), capture.dtype(name)) == (expected.shape, dtype)
        assert dtype_name(capture[name]) == dtype
        assert capture[name].tolist() == expected.tolist()
    assert capture.usage.warnings == {}
    assert capture.usage.ranges == {
        name: (list(CLEAN[name].shape), np.abs(CLEAN[name]).max()) for name in ("q", "k", "v", "qkv")
    }


@pytest.mark.parametrize("form", FORMS)
def test_each_form_reads_as_the_clean_one_and_can_be_saved_again(tmp_path, form):
    write, dtype = FORMS[form]
    write(path := tmp_path / "première capture")
    capture = load_capture(path)
    assert_clean(capture, dtype)
    assert (capture.recipe.origin, capture.recipe.causal, capture.scale) == (None, False, 8**-0.5)
    if "unused" not in capture:
        save_capture(tmp_path / "again", capture)
        assert_clean(load_capture(tmp_path / "again"), dtype)


def test_every_bfloat16_bit_pattern_survives(tmp_path):
    bits = np.arange(2**16, dtype=np.uint16)
    np.savez(tmp_path / "c.npz", x=bits.view("V2"))
    assert load_capture(tmp_path / "c.npz")["x"].view(mx.uint16).tolist() == bits.tolist()


def test_narrowing_float64_is_noted(tmp_path):
    npz(each(np.float64))(tmp_path / "c")
    capture = load_capture(tmp_path / "c")
    capture["q"]
    assert capture.usage.notes == ["float64 tensors were read as float32."]


def test_other_names_are_mapped(tmp_path):
    npz({f"attn.{name}_proj" if name in ("q", "k") else name: x for name, x in CLEAN.items()})(tmp_path / "c")
    assert_clean(load_capture(tmp_path / "c", {"q": "attn.q_proj", "k": "attn.k_proj"}))
    with pytest.raises(InputError, match=r"lacks the tensors 'q', 'k'\. It has: .*attn.q_proj.*--map q="):
        load_capture(tmp_path / "c").check_attention()
    with pytest.raises(InputError, match=r"Did you mean 'attn\.q_proj'"):
        load_capture(tmp_path / "c", {"q": "attn.q_prj"})
    with pytest.raises(InputError, match=r"--map query=attn\.q_proj: unknown"):
        load_capture(tmp_path / "c", {"query": "attn.q_proj"})


def test_two_spellings_of_one_name_need_a_choice(tmp_path):
    npz(CLEAN | {"Q": CLEAN["q"], "q": -CLEAN["q"]})(tmp_path / "c")
    with pytest.raises(InputError, match=r"letter case.*--map q="):
        load_capture(tmp_path / "c")
    assert_clean(load_capture(tmp_path / "c", {"q": "Q"}))


@pytest.mark.parametrize(
    ("change", "layout"), [(lambda x: x[None], "tokens"), (lambda x: x.swapaxes(0, 1), "heads")]
)
def test_the_other_layout_is_noticed_and_can_be_set(tmp_path, change, layout):
    npz(each(change, ("q", "k", "v")))(tmp_path / "c")
    assert_clean(load_capture(tmp_path / "c", layout=layout))
    with pytest.raises(InputError, match=f"--set layout={layout}"):
        load_capture(tmp_path / "c").check_attention()
    # A user's own benchmark only reads the tensor.
    capture = load_capture(tmp_path / "c", tokens=100)
    capture["q"]
    assert "more heads than tokens" in capture.usage.warnings["layout"].message


def test_cutting_to_a_few_tokens_is_no_sign_of_a_wrong_layout():
    capture = load_capture("sample", tokens=2)
    capture.check_attention()
    assert capture.usage.warnings == {}


@pytest.mark.parametrize(
    ("name", "array", "words"),
    [
        ("q", np.ones((2, 4, 13, 8)), "a batch of one"),
        ("q", np.ones((13, 32)), r"should be \[tokens, heads, head width\]"),
        ("q", np.ones((0, 4, 8)), "not empty"),
        ("q", np.ones((13, 4, 8), np.uint16), "dtype uint16. Save it as bfloat16"),
        ("q", np.array(["text"]), "dtype <U4"),
        ("k", np.ones((13, 3, 8)), "do not fit"),
        ("k_norm", np.ones(16), "k_norm has 16 values, and a head 8"),
        ("k_norm", np.ones((2, 8)), "one vector"),
        ("rope_cos", np.ones((5, 4)), r"should both be \[13, "),
        ("qkv.weight", np.ones((24, 64)), "transposed"),
    ],
)
def test_a_tensor_that_cannot_be_what_its_name_says_is_explained(tmp_path, name, array, words):
    npz(CLEAN | {name: array})(tmp_path / "c")
    capture = load_capture(tmp_path / "c")
    with pytest.raises(InputError, match=words):
        capture.preparation(), capture.weight("qkv")


@pytest.mark.parametrize(("value", "settings"), [(np.nan, {}), (-np.inf, {}), (1e5, {"dtype": "float16"})])
def test_values_that_are_not_finite_are_warned_of(tmp_path, value, settings):
    q = CLEAN["q"].copy()
    q[5, 1, 3] = value
    npz({"q": q})(tmp_path / "c")
    capture = load_capture(tmp_path / "c", **settings)
    capture["q"]
    assert "NaN or infinity" in capture.usage.warnings["non_finite_input"].message


def test_the_digest_is_the_files_sha256_and_follows_a_folders_contents(tmp_path):
    npz(CLEAN)(file := tmp_path / "c")
    assert load_capture(file).digest() == hashlib.sha256(file.read_bytes()).hexdigest()
    for name, arrays in (("a", CLEAN), ("b", CLEAN), ("other", each(np.negative, ["v"]))):
        folder(arrays)(tmp_path / name)
    a, b, other = (load_capture(tmp_path / name).digest() for name in ("a", "b", "other"))
    assert a == b != other


def test_a_file_called_sample_is_not_resized(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder(CLEAN)(Path("sample"))
    for source in (Path("sample"), "./sample"):
        assert_clean(load_capture(source).sized_for("cpu"))


@pytest.mark.parametrize(
    ("metadata", "words"),
    [
        ({"format": "qsabench-capture/2"}, "Upgrade"),
        ({"format": "qsabench-capture/1", "rope_width": "7"}, "metadata.rope_width"),
        ({"format": "qsabench-capture/1", "scale": "nan"}, "metadata.scale"),
    ],
)
def test_bad_metadata_of_ours_is_named(tmp_path, metadata, words):
    (tmp_path / "c").write_bytes(
        safetensors_bytes({"__metadata__": metadata, "x": entry([], 0, 4)}, bytes(4))
    )
    with pytest.raises(InputError, match=words):
        load_capture(tmp_path / "c")


def test_the_command_gives_an_odd_file_the_clean_ones_result(cli):
    save_capture(cli.folder / "clean.safetensors", CLEAN, causal=True)
    odd = each(lambda x: np.asfortranarray(x[None], np.float64))
    odd["their.q"], odd["K"] = odd.pop("q"), odd.pop("k")
    np.savez_compressed(cli.folder / "étape 1.npz", **odd)
    run = ("run", "attention-layout", "--variant", "qkv", "--blocks", 1, "--capture")
    clean = cli.json(*run, "clean.safetensors")
    found = cli.json(
        *run, "étape 1.npz", "--map", "q=their.q", "--set", "layout=tokens", "--set", "causal=true"
    )
    assert found["activation_ranges"] == clean["activation_ranges"]
    for key in ("id", "status", "input_hash", "flops"):
        assert found["trials"][0][key] == clean["trials"][0][key]
