"""QSA row by row in float64, sharing no code with the operator, and seeded parts to try it on."""

import mlx.core as mx
import numpy as np

from qsabench.kernels import qsa

HIDDEN = 24
CONFIG = qsa.Config(heads=3, head_dim=16, ratio=4, topk=3)
ROUTINGS = {
    "dense": qsa.Routing(),
    "flash": qsa.Routing(flash=True),
    "decode_tokens": qsa.Routing(decode=True),
    "gather_rows": qsa.Routing(gather=True, minimum=0, maximum=999),
    "flash_prefill": qsa.Routing(large=True),
}


def normal(seed, *shape, dtype=mx.float32):
    return mx.array(np.random.default_rng(seed).standard_normal(shape, np.float32)).astype(dtype)


def wide(array):
    return np.array(array.astype(mx.float32), np.float64)


def weights(config=CONFIG, dtype=mx.float32):
    return qsa.Weights(
        query_norm=normal(1, config.head_dim, dtype=dtype),
        key_norm=normal(2, config.head_dim, dtype=dtype),
        rotation=qsa.Rotation.from_base(1e4, config.head_dim // 2),
        projection=qsa.Dense(normal(3, (config.heads + 1) * config.head_dim, HIDDEN, dtype=dtype)),
    )


def norm_rotate(x, weight, rotation, position):
    x = x / np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + 1e-6) * wide(weight)
    half = rotation.width // 2
    turn = rotation.amplitude * np.exp(1j * position * wide(rotation.frequencies))
    turned = (x[..., :half] + 1j * x[..., half : 2 * half]) * turn
    return np.concatenate([turned.real, turned.imag, x[..., 2 * half :]], axis=-1)


def visible_sets(hidden, weights, config=CONFIG):
    """The tokens that each row of a whole sequence sees."""
    qk = (wide(hidden[0]) @ wide(weights.projection.weight).T).reshape(-1, config.heads + 1, config.head_dim)
    ratio, sets = config.ratio, []
    keys = [
        norm_rotate(qk[start : start + ratio, -1].mean(axis=0), weights.key_norm, weights.rotation, start)
        for start in range(0, len(qk) - ratio + 1, ratio)
    ]
    for p, row in enumerate(qk):
        queries, complete = norm_rotate(row[:-1], weights.query_norm, weights.rotation, p), (p + 1) // ratio
        ranked = sorted(range(complete), key=lambda j: np.maximum(queries @ keys[j], 0).sum() - j * 1e-12)
        tokens = {j * ratio + i for j in ranked[-config.topk :] for i in range(ratio)}
        sets.append(tokens | set(range(complete * ratio, p + 1)))
    return sets


def sets_of(selection, rows, pos, ratio=CONFIG.ratio):
    """The same, read from any lane's arrays."""
    arrays, sets = [np.array(array) for array in selection.arrays], []
    for s, p in enumerate(range(pos, pos + rows)):
        if selection.lane == "none":
            tokens = range(p + 1)
        elif selection.lane == "dense":
            tokens = np.flatnonzero(arrays[0][0, 0, s])
        else:
            tokens = arrays[0] if len(arrays) == 1 else arrays[0][s][arrays[1][s]]
        if selection.lane in ("flash", "flash_prefill"):
            tail = selection.tail if selection.lane == "flash" else (p + 1) // ratio * ratio
            tokens = [*(j * ratio + i for j in tokens for i in range(ratio)), *range(tail, p + 1)]
        assert len(set(tokens)) == len(tokens)
        sets.append(set(map(int, tokens)))
    return sets


def attention(q, keys, values, sets, scale):
    """q is [S, Hq, Dh], and keys and values [Hkv, T, Dh]."""
    out, group = np.zeros_like(q), q.shape[1] // keys.shape[0]
    for s, h in np.ndindex(q.shape[:2]):
        tokens = sorted(sets[s])
        logits = keys[h // group, tokens] @ q[s, h] * scale
        shares = np.exp(logits - logits.max())
        out[s, h] = shares @ values[h // group, tokens] / shares.sum()
    return out
