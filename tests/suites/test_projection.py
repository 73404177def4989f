import mlx.core as mx
import numpy as np
import pytest

import qsabench
from qsabench.case.case import resolve
from qsabench.suites.projection import projection

TOKENS, DEPTH, WIDTH = 5, 12, 6


def projections(path, heads, kept, **settings):
    """A case on small integers, whose products are exact, and the q, k and v that it should give."""
    rng = np.random.default_rng(0)
    x = rng.integers(-4, 4, (TOKENS, DEPTH)).astype(np.float32)
    weights = [rng.integers(-4, 4, (count * WIDTH, DEPTH)).astype(np.float32) for count in heads]
    groups = heads[1] if settings.get("qkv_layout") == "interleaved" else 1
    fused = np.concatenate([w.reshape(groups, -1, DEPTH) for w in weights], axis=1).reshape(-1, DEPTH)
    outputs = [x @ weight.T for weight in weights]
    others = {name: y.reshape(TOKENS, -1, WIDTH) for name, y in zip("qkv", outputs, strict=True)}
    others["out"] = outputs[0]
    qsabench.save_capture(path, {"qkv": x, "qkv.weight": fused} | {n: others[n] for n in kept}, **settings)
    return projection(qsabench.load_capture(path), "cpu"), outputs


@pytest.mark.parametrize(
    ("heads", "kept", "settings"),
    [
        ((2, 2, 2), [], {}),
        ((4, 1, 1), "qkv", {}),
        ((4, 1, 1), ["out"], {}),
        ((2, 2, 2), "qkv", {"qkv_layout": "interleaved"}),
        ((4, 2, 2), "qkv", {"qkv_layout": "interleaved"}),
    ],
)
def test_every_side_gives_q_k_and_v(tmp_path, heads, kept, settings):
    case, expected = projections(tmp_path / "c", heads, kept, **settings)
    inputs = case.make_inputs()
    assert list(case.candidates) == ["kv", "qk", "qkv"]
    assert case.flops == 2 * TOKENS * DEPTH * sum(heads) * WIDTH
    for entry in (case.control, *case.candidates.values()):
        assert [y.tolist() for y in resolve(entry, inputs).fn(*inputs)] == [y.tolist() for y in expected]


def test_a_weight_that_does_not_split_is_explained(tmp_path):
    qsabench.save_capture(tmp_path / "c", {"qkv": mx.ones((3, 4)), "qkv.weight": mx.ones((10, 4))})
    with pytest.raises(qsabench.InputError, match="10 rows, which do not split"):
        projection(qsabench.load_capture(tmp_path / "c"), "cpu")


def test_the_scenario_runs_on_the_sample_and_says_that_the_weights_stand_in(cli):
    result = cli.json("run", "projection", "--blocks", 1, "--warmup", 0, "--set", "tokens=7")
    assert [(t["variant"], t["status"]) for t in result["trials"]] == [(v, "ok") for v in ("kv", "qk", "qkv")]
    assert result["inputs"]["notes"] == ["Seeded random weights stand in for qkv.weight."]
    assert list(result["activation_ranges"]) == ["qkv"]
