"""Results with scripted samples, as documents and as files."""

import json
import random

ENVIRONMENT = {
    "platform": "Linux",
    "machine": "x86_64",
    "cuda": {"device_name": "Card A"},
    "versions": {"mlx": "0.32.4"},
    "precision_environment": {},
}


def trial(
    variant="fused", control=2.0, candidate=1.0, *, blocks=16, noise=0.002, seed=0, group="op", **fields
):
    """An `ok` trial with samples and no statistics, which reading derives."""
    dice = random.Random(seed)

    def arm(ms):
        return {"samples_ms": [round(ms * dice.lognormvariate(0, noise), 7) for _ in range(2 * blocks)]}

    return {
        "id": f"{group}/{variant}",
        "group": group,
        "variant": variant,
        "status": "ok",
        "order": ["control", "candidate", "candidate", "control"] * blocks,
        "control": arm(control),
        "candidate": arm(candidate),
        "max_abs": 0.0,
        "relative_rmse": 0.0,
        "equal_fraction": 1.0,
        "input_hash": "a1",
        **fields,
    }


def untimed(variant, status="error", error="TypeError: no", **fields):
    return {
        "id": f"op/{variant}",
        "group": "op",
        "variant": variant,
        "status": status,
        "error": error,
        **fields,
    }


def result(*trials, **fields):
    return {
        "format": "qsabench/1",
        "complete": True,
        "environment": ENVIRONMENT,
        "trials": list(trials),
        **fields,
    }


def save(path, document):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(document), encoding="utf-8")
    return path
