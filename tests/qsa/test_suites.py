"""The two QSA suites on the CPU: their grids, their controls, and what their checks let through."""

import sys

import mlx.core as mx
import numpy as np
import pytest

import qsabench
from qsabench.case.case import resolve
from qsabench.kernels.qsa import Selection, plain, stock
from qsabench.suites.qsa_attention import draw_blocks, qsa_attention
from qsabench.suites.qsa_kernels import KERNELS, qsa_kernels
from qsabench.suites.qsa_select import qsa_select
from qsabench.suites.qsa_shapes import RATIO, Shape
from qsabench.suites.qsa_view import near_the_cut, settled_blocks


@pytest.fixture(autouse=True)
def seeded_and_uncompiled():
    """On the CPU each compiled kernel costs a run of the C++ compiler."""
    mx.random.seed(0)
    np.random.seed(0)
    mx.disable_compile()
    with mx.stream(mx.cpu):
        yield
    mx.enable_compile()


def assert_all_agree(case):
    inputs = case.make_inputs()
    control = resolve(case.control, inputs)
    for name, candidate in case.entries():
        side = resolve(candidate, inputs)
        trial = qsabench.measure(control, side, *inputs, view=case.view, blocks=1, warmup=0, budget=0.01)
        assert trial.status == "ok", f"{name}: {trial.error}"
    for name, option in case.control.options.items():
        trial = qsabench.measure(control, option, *inputs, view=case.view, blocks=1, warmup=0, budget=0.01)
        assert trial.status == "ok", f"{name}: {trial.error}"
    for name, option in case.control.options.items():
        trial = qsabench.measure(control, option, *inputs, view=case.view, blocks=1, warmup=0, budget=0.01)
        assert trial.status == "ok", f"{name}: {trial.error}"


@pytest.mark.parametrize(("rows", "context"), [(1, 131), (5, 130), (30, 30)])
def test_every_selection_agrees_with_the_control(rows, context):
    assert_all_agree(qsa_select("cpu", rows, context, topk=5))


@pytest.mark.parametrize(
    ("rows", "context", "selection"), [(1, 43, "random"), (14, 14, "overlapping"), (2, 16, "all")]
)
def test_every_attention_agrees_with_the_control(rows, context, selection):
    assert_all_agree(qsa_attention("cpu", rows, context, selection, topk=2))


def test_golden_records_hold_no_race(monkeypatch):
    monkeypatch.setattr(qsabench, "measure", lambda *_, **__: pytest.fail("raced"))
    case = qsa_attention("cpu", 1, 43, "random", topk=2)
    assert resolve(case.control, case.make_inputs()).implementation.startswith("gathered rows")


@pytest.mark.parametrize("kernel", KERNELS)
def test_every_kernel_is_held_against_its_definition(kernel):
    case = qsa_kernels("cpu", kernel, 6, 130, topk=5)
    inputs = case.make_inputs()
    trial = qsabench.measure(case.control, case.candidates["fused"], *inputs, blocks=1, warmup=0, budget=0.01)
    assert trial.status == "ok", trial.error
    outputs = case.control.fn(*inputs)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    # A norm's weight is not counted.
    assert case.bytes == sum(x.nbytes for x in (*inputs, *outputs) if x.ndim > 1)


@pytest.mark.parametrize("suite", [qsa_select, qsa_attention])
def test_a_gpu_gets_the_real_sizes(suite):
    sizes = {(point["rows"], point["context"]) for point in suite.points("cuda")}
    assert sizes == {(rows, context) for rows in (1, 8, 2048) for context in (8192, 32768, 131072)}


@pytest.mark.parametrize(("rows", "context"), [(0, 64), (65, 64), (1, 3), (1.5, 64)])
def test_impossible_sizes_are_refused(rows, context):
    with pytest.raises(qsabench.InputError):
        qsa_select("cpu", rows, context)


def test_torch_is_skipped_where_it_is_missing(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(qsabench.Skip, match="torch"):
        qsa_select("cuda", 1, 64, peer="torch").make_inputs()


class TestView:
    """One row keeps three of six blocks, and the third and fourth best differ only by rounding."""

    shape = Shape(rows=1, context=6 * RATIO, topk=3)

    def view(self, output):
        pooled = mx.array([[9.0], [5.000001], [1.0], [7.0], [5.0], [4.99]])
        seen = settled_blocks(output, near_the_cut(mx.ones((1, 1, 1)), pooled, self.shape), self.shape)
        return {name: x.tolist() for name, x in seen.items()}

    def of(self, *ids):
        return self.view((mx.array([ids]), mx.array([[each >= 0 for each in ids]])))

    def test_order_and_blocks_at_the_cut_may_differ(self):
        assert self.of(0, 1, 3) == self.of(4, 3, 0)

    @pytest.mark.parametrize("ids", [(0, 3, 5), (0, 1, 4), (0, 3, 3), (0, 3, -1)])
    def test_nothing_else_may(self, ids):
        assert self.of(0, 1, 3) != self.of(*ids)

    def test_a_mask_may_not_have_extra_blocks(self):
        def masked(*marks):
            return self.view(Selection("dense", (mx.repeat(mx.array(marks) > 0, RATIO)[None, None, None],)))

        assert masked(1, 0, 0, 1, 1, 0) == self.of(0, 1, 3) != masked(1, 1, 0, 1, 1, 0)


@pytest.mark.parametrize(("overlapping", "least", "most"), [(True, 0.89, 0.91), (False, 0.0, 0.1)])
def test_neighbours_overlap_as_labelled(overlapping, least, most):
    ids, valid = map(np.array, draw_blocks(Shape(rows=20, context=8000, topk=100), overlapping))
    assert valid.all()
    assert (np.diff(ids) > 0).all()
    assert (ids.max(axis=1) < (7981 + np.arange(20)) // RATIO).all()
    assert least <= np.mean([np.isin(ids[row], ids[row - 1]).mean() for row in range(1, 20)]) <= most


@pytest.mark.parametrize("form", stock.FORMS.values(), ids=list(stock.FORMS))
def test_stock_paths_in_tiles_match_plain(form, monkeypatch):
    monkeypatch.setattr(stock, "TILE_BYTES", 2000)
    queries, pooled, pos = mx.random.normal((15, 4, 8)), mx.random.normal((11, 8)), 30
    ids, valid = plain.top_blocks(plain.scores(queries, pooled, pos, RATIO), 3, pos, RATIO)
    chosen, seen = stock.select(queries, pooled, 3, pos, RATIO)
    assert mx.array_equal(mx.sort(chosen, axis=1), ids)
    assert mx.array_equal(seen, valid)

    q, keys, values = mx.random.normal((15, 6, 8)), *mx.random.normal((2, 2, 45, 8))
    expected = plain.attend(q, keys, values, ids, valid, pos, RATIO, 0.3)
    tokens, mask = stock.Tokens.of(ids, valid, pos, RATIO), stock.mask_of(ids, valid, pos, RATIO)
    assert mx.allclose(stock.attend_gathered(form, q, keys, values, tokens, 0.3), expected, atol=1e-5)
    assert mx.allclose(stock.attend_masked(form, q, keys, values, mask, 0.3), expected, atol=1e-5)
