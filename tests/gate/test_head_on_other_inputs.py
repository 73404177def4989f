"""A head is held to its base on more than the given input."""

from tests.gate.repository import WIDE, Repository, rows_of

BENCHMARKS = """
    import mlx.core as mx
    import numpy as np
    import qsabench
    from edition import HEAD

    def relu(x):
        return x * 1 if HEAD else np.maximum(x, 0)

    @qsabench.benchmark()
    def narrowed():
        return qsabench.Case(inputs=(np.random.rand(64),), control=relu)

    @qsabench.benchmark()
    def within_its_domain():
        return qsabench.Case(inputs=(np.random.rand(64),), control=relu, domain=lambda x: x.min() >= 0)

    @qsabench.benchmark()
    def forgets_a_weight():
        control = lambda x, w: x * 1 if HEAD else x * w
        return qsabench.Case(inputs=(np.random.rand(64), np.ones(64)), control=control)

    @qsabench.benchmark()
    def frozen():
        sample = lambda x: mx.random.categorical(x)
        control = mx.compile(sample) if HEAD else sample
        return qsabench.Case(inputs=(mx.random.normal((16, 64)),), control=control)

    @qsabench.benchmark()
    def reordered():
        control = lambda x: (x[:, ::-1] if HEAD else x).cumsum(-1)[:, -1]
        return qsabench.Case(inputs=(np.random.rand(16, 64).astype("f4"),), control=control)
"""


def test_a_head_that_is_right_only_on_the_given_input_fails(tmp_path):
    repository = Repository(tmp_path, {"bench.py": BENCHMARKS, "edition.py": "HEAD = 0"})
    repository.write("edition.py", "HEAD = True")
    rows = rows_of(repository.json("gate", "bench.py", "--base", "HEAD", *WIDE, code=1))
    reasons = {name.partition("/")[0]: row["reason"] for name, row in rows.items() if row["fails"]}
    assert reasons.keys() == {"narrowed", "forgets_a_weight", "frozen"}
    assert "inputs[0] with other signs" in reasons["narrowed"] and "the next call" in reasons["frozen"]
    assert "ignores inputs[1]" in reasons["forgets_a_weight"]
