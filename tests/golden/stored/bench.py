"""The benchmark behind format-1.jsonl. Its arithmetic is exact, so its bits are the same on every device."""

import mlx.core as mx

import qsabench


@qsabench.benchmark(rows=[1, 3])
def double(rows):
    def outputs(y):
        return {"y": y, "whole": y.astype(mx.int32), "unit": "twice"}

    return qsabench.Case(
        inputs=((mx.arange(rows * 8).reshape(rows, 8) / 4).astype(mx.bfloat16),),
        control=lambda x: outputs(x * 2),
        candidates={"sum": lambda x: outputs(x + x)},
    )
