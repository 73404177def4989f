"""Small records of each kind, well formed but with made-up outputs."""

import json

_OUTPUTS = {"shapes": [[1]], "sha256": ["0" * 64]}
EAGER = _OUTPUTS | {"kernel": "eager", "dtype": "float16", "tf32": False, "rows": 3, "pos": 13, "ratio": 2}
EAGER |= {"topk": 4, "tile": 0, "large": False, "flash": False, "decode": False, "gather": True}
EAGER |= {"minimum": 0, "maximum": 8, "lane": "gather_rows", "tail": None}
PREFIX = _OUTPUTS | {"kernel": "prefix", "dtype": "float16", "tf32": True, "profile": 3, "dim": 96, "rot": 48}
PREFIX |= {"fused": True, "kind": "dense", "step": 0, "rows": 5, "trim": 0, "pos": 0, "offset": 0}
PREFIX |= {"pooled_len": 1, "lane": "none", "names": ["raw"]}
COMMIT = _OUTPUTS | {"kernel": "commit", "quantized": True, "step": 0, "rows": 1, "pos": 0, "mode": "blocks"}
COMMIT |= {"supplied": False, "frequencies": [1.0, 0.5], "kind": "flash", "tail": 0, "pooled_len": 0}
COMMIT |= {"report": {}}
TRIAL = _OUTPUTS | {"kernel": "f/g", "format": "qsabench-golden/1", "source": {"target": "./gone.py"}}
TRIAL |= {"device": "x", "names": ["output"], "dtypes": ["float32"], "constants": None, "control": None}
TRIAL |= {"input_hash": "0"}


def save(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records), encoding="utf-8")
    return path


def load(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]
