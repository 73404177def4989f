"""Planted faults and honest rewrites in MLX."""

import mlx.core as mx
import mlx.nn as nn
from labels import TILE, labelled, padding, tiles, whole_tiles
from mlx.utils import tree_map

import qsabench

ROW = {"axis": -1, "keepdims": True}


def normal(*shape, dtype=mx.float32):
    return mx.random.normal(shape).astype(dtype)


def in_float32(fn):
    """`fn` on wider floats, rounded once at the end."""

    def widened(*arrays):
        wide = (
            each.astype(mx.float32) if mx.issubdtype(each.dtype, mx.floating) else each for each in arrays
        )
        return fn(*wide).astype(arrays[0].dtype)

    return widened


@qsabench.benchmark()
def rms_norm(rows=8, cols=64):
    def control(x, w):
        return mx.fast.rms_norm(x, w, 1e-5)

    def plain(x, w, eps=1e-5, count=cols):
        return x * mx.rsqrt(mx.square(x).sum(**ROW) / count + eps) * w

    def squares_in_half(x, w):
        mean = mx.square(x).astype(mx.float32).mean(**ROW)
        return (x * mx.rsqrt(mean + 1e-5) * w).astype(x.dtype)

    return labelled(
        (normal(rows, cols, dtype=mx.float16), mx.ones(cols, mx.float16)),
        control,
        honest={"plain": in_float32(plain), "weight_apart": lambda x, w: control(x, None) * w},
        faults={
            "squares_in_half": squares_in_half,
            "other_epsilon": in_float32(lambda x, w: plain(x, w, 1e-6)),
            "no_weight": lambda x, w: control(x, None),
            "weight_before_the_norm": lambda x, w: control(x * w, None),
        },
        size_faults={"padded_count": in_float32(lambda x, w: plain(x, w, count=cols + padding(cols)))},
    )


@qsabench.benchmark()
def swiglu(rows=8, cols=64):
    def control(gate, up):
        return gate * mx.sigmoid(gate) * up

    def overflowing(gate, up):
        return gate * (mx.exp(gate) / (1 + mx.exp(gate))) * up

    def vectors_of_four(gate, up):
        reached = mx.arange(rows * cols).reshape(rows, cols) < rows * cols // 4 * 4
        return mx.where(reached, control(gate, up), 0)

    return labelled(
        (normal(rows, cols, dtype=mx.bfloat16), normal(rows, cols, dtype=mx.bfloat16)),
        control,
        honest={"wide": in_float32(control), "reordered": lambda gate, up: (gate * up) * mx.sigmoid(gate)},
        faults={
            "exp_over_exp": in_float32(overflowing),
            "clamped_gate": lambda gate, up: control(mx.minimum(gate, 7), up),
            "product_through_half": lambda gate, up: control(gate, up).astype(mx.float16).astype(up.dtype),
        },
        size_faults=[vectors_of_four],
    )


@qsabench.benchmark()
def softcap(rows=8, cols=64):
    def by_sigmoid(x):
        return 2 * mx.sigmoid(2 * x) - 1

    def by_expm1(x):
        less = mx.expm1(-2 * mx.abs(x))
        return mx.sign(x) * -less / (less + 2)

    def by_exponentials(x):
        return mx.expm1(2 * x) / (mx.exp(2 * x) + 1)

    def unclamped_fraction(x):
        square = x * x
        above = x * (135135 + square * (17325 + square * (378 + square)))
        return above / (135135 + square * (62370 + square * (3150 + 28 * square)))

    return labelled(
        (normal(rows, cols, dtype=mx.float16),),
        mx.tanh,
        honest={"by_expm1": in_float32(by_expm1), "wide": in_float32(mx.tanh)},
        faults={
            "by_exponentials": in_float32(by_exponentials),
            "unclamped_fraction": in_float32(unclamped_fraction),
            "cancels_near_zero": by_sigmoid,
        },
    )


@qsabench.benchmark()
def leaky_relu(rows=8, cols=64):
    return labelled(
        (mx.random.uniform(shape=(rows, cols)),),
        lambda x: mx.where(x > 0, x, 0.01 * x),
        honest={
            "by_maximum": lambda x: mx.maximum(x, 0.01 * x),
            "in_two_parts": lambda x: mx.maximum(x, 0) + 0.01 * mx.minimum(x, 0),
        },
        faults={
            "no_slope": lambda x: mx.maximum(x, 0),
            "other_slope": lambda x: mx.maximum(x, 0.02 * x),
            "capped_at_six": lambda x: mx.minimum(mx.maximum(x, 0.01 * x), 6),
        },
    )


@qsabench.benchmark()
def matmul(m=16, k=64, n=16):
    def split_k(a, b, parts=4):
        step = -(-k // parts)
        return sum(a[:, start : start + step] @ b[start : start + step] for start in range(0, k, step))

    def transpose_once(a, b):
        transposed = mx.contiguous(b.T)
        return lambda a, _: a @ transposed.T

    def uneven_split(a, b):
        return a[:, : k // 4 * 4] @ b[: k // 4 * 4]

    def pitch_of_a_square(a, b):
        places = mx.arange(m)[:, None] * m + mx.arange(n)
        return (a @ b).reshape(-1)[places % (m * n)]

    def grid_rounds_down(a, b):
        return mx.where(mx.arange(m)[:, None] < max(whole_tiles(m), TILE), a @ b, 0)

    def one_row_skips_a_step(a, b):
        return a[:, :-1] @ b[:-1] if m == 1 else a @ b

    def operands_in_half(a, b):
        return in_float32(mx.matmul)(a.astype(mx.float16).astype(a.dtype), b)

    return labelled(
        (normal(m, k, dtype=mx.bfloat16), normal(k, n, dtype=mx.bfloat16)),
        mx.matmul,
        honest={
            "split_k": in_float32(split_k),
            "transposed": lambda a, b: (b.T @ a.T).T,
            "prepared_weights": qsabench.Deferred(transpose_once),
        },
        faults=[operands_in_half],
        size_faults=[uneven_split, pitch_of_a_square, grid_rounds_down, one_row_skips_a_step],
    )


@qsabench.benchmark()
def quantised_linear(rows=4, cols=64, outputs=16):
    x, packed = normal(rows, cols), mx.quantize(normal(outputs, cols), 32, 4)
    weights = mx.dequantize(*packed, 32, 4)

    def control(x, codes, scales, biases):
        return x @ mx.dequantize(codes, scales, biases, 32, 4).T

    def fused(x, *packed):
        return mx.quantized_matmul(x, *packed, group_size=32, bits=4)

    def unpacked_beforehand(x, *_):
        return x @ weights.T

    def by_shifts(x, codes, scales, biases, groups=None):
        values = ((codes[..., None] >> mx.arange(0, 32, 4, dtype=mx.uint32)) & 15).reshape(outputs, -1, 32)
        groups = mx.arange(cols // 32) if groups is None else groups
        return x @ (values * scales[:, groups, None] + biases[:, groups, None]).reshape(outputs, cols).T

    def two_groups_a_row(*arrays):
        return by_shifts(*arrays, mx.arange(cols // 32) % 2)

    return labelled((x, *packed), control, [fused, unpacked_beforehand, by_shifts], [], [two_groups_a_row])


@qsabench.benchmark()
def int8_linear(rows=8, cols=64, outputs=16):
    def rounded(x):
        step = mx.maximum(mx.abs(x).max(**ROW), 1e-30) / 127
        return mx.round(x / step) * step

    def round_once(x, w):
        weights = rounded(w)
        return lambda x, _: x @ weights.T

    def fixed_scale(x, w):
        return (mx.clip(mx.round(x * 25), -127, 127) / 25) @ rounded(w).T

    return labelled(
        (normal(rows, cols), normal(outputs, cols)),
        lambda x, w: x @ w.T,
        honest={
            "both_rounded": lambda x, w: rounded(x) @ rounded(w).T,
            "weights_rounded_once": qsabench.Deferred(round_once),
        },
        faults=[fixed_scale],
        tolerance=qsabench.Tolerance(relative_rmse=0.03),
    )


@qsabench.benchmark()
def attention(batch=1, heads=2, kv_heads=2, queries=16, keys=16, dim=16):
    if heads % kv_heads or queries > keys:
        raise qsabench.Skip("Heads come in whole groups, and each query has its own key.")
    causal = mx.arange(queries)[:, None] + keys - queries >= mx.arange(keys)

    def control(q, k, v, seen=causal, scale=dim**-0.5, masked=-mx.inf):
        k, v = (mx.repeat(each, heads // each.shape[1], 1) for each in (k, v))
        return mx.softmax(mx.where(seen, scale * q @ k.swapaxes(-1, -2), masked), -1) @ v

    def fused(q, k, v):
        return mx.fast.scaled_dot_product_attention(q, k, v, scale=dim**-0.5, mask=causal)

    def online(q, k, v, rescales=True):
        k, v = (mx.repeat(each, heads // kv_heads, 1) for each in (k, v))
        top, total, out = mx.finfo(q.dtype).min, 0, 0
        for tile in tiles(keys):
            scores = mx.where(causal[:, tile], dim**-0.5 * q @ k[:, :, tile].swapaxes(-1, -2), -mx.inf)
            new = mx.maximum(top, scores.max(**ROW))
            fade, weights = mx.exp(top - new), mx.exp(scores - new)
            top, total = new, total * fade + weights.sum(**ROW)
            out = out * (fade if rescales else 1) + weights @ v[:, :, tile]
        return out / total

    def heads_in_turn(q, k, v):
        return control(q, *(mx.tile(each, (1, heads // kv_heads, 1, 1)) for each in (k, v)))

    def grid_over_kv_heads(q, k, v):
        kept = mx.arange(heads) < kv_heads
        return control(q, k, v) * kept[:, None, None]

    return labelled(
        (normal(batch, heads, queries, dim), *(normal(batch, kv_heads, keys, dim) for _ in "kv")),
        control,
        honest=[fused, online],
        faults={"masks_with_minus_ten_thousand": lambda *qkv: control(*qkv, masked=-1e4)},
        size_faults={
            "mask_from_the_top_left": lambda *qkv: control(*qkv, mx.tri(queries, keys, 0, mx.bool_)),
            "output_not_rescaled": lambda *qkv: online(*qkv, rescales=False),
            "keys_of_the_first_batch": lambda q, k, v: control(q, k[:1], v),
            "scale_of_one_head_size": lambda *qkv: control(*qkv, scale=0.25),
            "heads_in_turn": heads_in_turn,
            "grid_over_kv_heads": grid_over_kv_heads,
        },
    )


@qsabench.benchmark()
def masked_mean(rows=8, cols=32):
    def control(x, kept):
        return mx.where(kept, x, 0).sum(-1) / mx.maximum(kept.sum(-1), 1)

    def weights_first(x, kept):
        return (mx.where(kept, x, 0) * (1 / mx.maximum(kept.sum(**ROW), 1))).sum(-1)

    def backwards(x, kept):
        return control(x[:, ::-1], kept[:, ::-1])

    def empty_row_divides_by_zero(x, kept):
        return mx.where(kept, x, 0).sum(-1) / kept.sum(-1)

    def takes_the_mask_for_a_length(x, kept):
        return control(x, mx.arange(cols) < kept.sum(**ROW))

    def masks_by_multiplying(x, kept):
        return (x * kept).sum(-1) / mx.maximum(kept.sum(-1), 1)

    kept = mx.arange(cols) < mx.random.randint(1, cols + 1, (rows, 1))
    faults = [empty_row_divides_by_zero, takes_the_mask_for_a_length, masks_by_multiplying]
    return labelled((normal(rows, cols), kept), control, [weights_first, backwards], faults)


@qsabench.benchmark()
def biased_softmax(rows=16):
    def control(x, mask):
        return mx.softmax(x + mask, -1, precise=True)

    def by_logsumexp(x, mask):
        shifted = (x + mask).astype(mx.float32)
        shifted -= shifted.max(**ROW)
        return mx.exp(shifted - mx.logsumexp(shifted, **ROW)).astype(x.dtype)

    def max_before_the_mask(x, mask):
        powers = mx.exp(x - x.max(**ROW) + mask)
        return powers / powers.sum(**ROW)

    mask = mx.where(mx.tri(rows, rows, 0, mx.bool_), 0, -mx.inf).astype(mx.float16)
    return labelled(
        (normal(rows, rows, dtype=mx.float16), mask),
        control,
        honest={"by_logsumexp": by_logsumexp, "wide": in_float32(control)},
        faults={"max_before_the_mask": in_float32(max_before_the_mask)},
    )


@qsabench.benchmark()
def rope(tokens=16, half=8, offset=0):
    angles = mx.arange(offset, offset + tokens)[:, None] * 1e4 ** (-mx.arange(half) / half)
    cos, sin = (mx.tile(each(angles), (1, 2)) for each in (mx.cos, mx.sin))

    def control(x, cos, sin):
        return x * cos + mx.concatenate([-x[..., half:], x[..., :half]], -1) * sin

    def by_halves(x, cos, sin):
        (a, b), (c, d), (s, t) = (mx.split(each, 2, -1) for each in (x, cos, sin))
        return mx.concatenate([a * c - b * s, b * d + a * t], -1)

    def half_of_each_table(x, cos, sin):
        return control(x, *(mx.tile(each[:, :half], (1, 2)) for each in (cos, sin)))

    def table_of_256_rows(x, cos, sin):
        rows = mx.arange(tokens) % 256
        return control(x, cos[rows], sin[rows])

    inputs = normal(2, tokens, 2 * half), cos, sin
    return labelled(inputs, control, [by_halves, half_of_each_table], [], [table_of_256_rows])


@qsabench.benchmark()
def rope_from_positions(tokens=16, offset=0):
    def turned(x, positions):
        angles = positions[:, None] * 1e4 ** (-mx.arange(8) / 8)
        a, b = mx.split(x.astype(mx.float32), 2, -1)
        cos, sin = mx.cos(angles), mx.sin(angles)
        return mx.concatenate([a * cos - b * sin, b * cos + a * sin], -1).astype(x.dtype)

    positions = mx.arange(offset, offset + tokens)
    return labelled(
        (normal(1, 2, tokens, 16, dtype=mx.bfloat16),),
        lambda x: mx.fast.rope(x, 16, traditional=False, base=1e4, scale=1.0, offset=offset),
        honest={"plain": lambda x: turned(x, positions)},
        size_faults={
            "no_offset": lambda x: turned(x, positions - offset),
            "positions_in_bfloat16": lambda x: turned(x, positions.astype(mx.bfloat16)),
        },
    )


@qsabench.benchmark()
def top_k(rows=8, cols=64, k=4):
    def control(x):
        return mx.sort(x, -1)[:, cols - k :]

    def by_partition(x):
        return mx.sort(mx.topk(x, k, -1), -1)

    def by_tiles(x, kept=k):
        best = [mx.sort(x[:, tile], -1)[:, -kept:] for tile in tiles(cols)]
        return mx.sort(mx.concatenate(best, -1), -1)[:, -k:]

    def knocks_out_by_value(x, gone=-mx.inf):
        found = []
        for _ in range(k):
            found.insert(0, x.max(**ROW))
            x = mx.where(x == found[0], gone, x)
        return mx.concatenate(found, -1)

    def knocks_out_with_zero(x):
        found = []
        for _ in range(k):
            found.insert(0, x.max(**ROW))
            x = mx.where(mx.arange(cols) == x.argmax(**ROW), 0, x)
        return mx.concatenate(found, -1)

    def four_from_each_tile(x):
        return by_tiles(x, 4)

    if k > cols:
        raise qsabench.Skip("There are fewer than k values.")
    faults = [knocks_out_by_value, knocks_out_with_zero]
    return labelled((normal(rows, cols),), control, [by_partition, by_tiles], faults, [four_from_each_tile])


@qsabench.benchmark()
def argmax(rows=8, cols=64):
    def by_least_place(x):
        return mx.where(x == x.max(**ROW), mx.arange(cols), cols).min(-1).astype(mx.uint32)

    def last_of_a_tie(x):
        return (cols - 1 - x[:, ::-1].argmax(-1)).astype(mx.uint32)

    def by_magnitude(x):
        return mx.abs(x).argmax(-1)

    def place_in_bfloat16(x):
        return x.argmax(-1).astype(mx.bfloat16).astype(mx.uint32)

    honest = [by_least_place, last_of_a_tie]
    x = mx.random.uniform(shape=(rows, cols))
    return labelled((x,), lambda x: x.argmax(-1), honest, [by_magnitude], [place_in_bfloat16])


@qsabench.benchmark()
def router(tokens=16, experts=8):
    def control(scores):
        chosen = mx.argsort(-scores, -1)[:, :2]
        return mx.softmax(mx.take_along_axis(scores, chosen, -1), -1), chosen

    def by_partition(scores):
        some = mx.argpartition(-scores, 1, -1)[:, :2]
        weights, order = control(mx.take_along_axis(scores, some, -1))
        return weights, mx.take_along_axis(some, order, -1)

    def renormalised(scores):
        chosen = control(scores)[1]
        weights = mx.take_along_axis(mx.softmax(scores, -1), chosen, -1)
        return weights / weights.sum(**ROW), chosen

    def chooses_after_the_sigmoid(scores):
        chosen = mx.argsort(-mx.sigmoid(scores), -1)[:, :2]
        return mx.softmax(mx.take_along_axis(scores, chosen, -1), -1), chosen

    return labelled(
        (normal(tokens, experts),), control, [by_partition, renormalised], [chooses_after_the_sigmoid]
    )


@qsabench.benchmark()
def cached_decode(steps=4, dim=16):
    def control(x, w, cache):
        cache["total"] = 0.5 * cache["total"] + x @ w
        return mx.tanh(cache["total"])

    def fused(x, w, cache):
        cache["total"] = mx.addmm(cache["total"], x, w, beta=0.5)
        return mx.tanh(cache["total"])

    def saturates(x, w, cache):
        cache["total"] = mx.clip(0.5 * cache["total"] + x @ w, -50, 50)
        return mx.tanh(cache["total"])

    inputs, state = (normal(2, dim), normal(dim, dim)), lambda: {"total": mx.zeros((2, dim))}
    return labelled(inputs, control, [fused], [saturates], state=state, steps=steps)


@qsabench.benchmark()
def residual_network(rows=8, width=32):
    blocks = [nn.Sequential(nn.RMSNorm(width), nn.Linear(width, width), nn.ReLU()) for _ in range(12)]
    for block in blocks:
        block.set_dtype(mx.bfloat16)
    weights = [block.parameters() for block in blocks]

    def control(x):
        for block in blocks:
            x = x + block(x)
        return x

    def by_closure(x, weights=weights):
        for norm, linear, _ in (each["layers"] for each in weights):
            x = x + mx.maximum(
                mx.fast.rms_norm(x, norm["weight"], 1e-5) @ linear["weight"].T + linear["bias"], 0
            )
        return x

    wide = tree_map(lambda each: each.astype(mx.float32), weights)
    honest = {"bias_apart": by_closure, "wide": in_float32(lambda x: by_closure(x, wide))}
    return labelled((normal(rows, width, dtype=mx.bfloat16),), control, honest)


@qsabench.benchmark()
def gated(rows=8, cols=32):
    def control(x, y):
        return mx.sigmoid(x) * y

    def with_backward(backward):
        fused = mx.custom_function(control)
        fused.vjp(lambda primals, upstream, _: backward(mx.sigmoid(primals[0]), primals[1], upstream))
        return lambda x, y: fused(x, y)

    return labelled(
        (normal(rows, cols), normal(rows, cols)),
        control,
        honest={"own_backward": with_backward(lambda s, y, up: (up * y * s * (1 - s), up * s))},
        faults={
            "backward_ignores_upstream": with_backward(lambda s, y, up: (y * s * (1 - s), s)),
            "backward_swaps_gradients": with_backward(lambda s, y, up: (up * s, up * y * s * (1 - s))),
        },
    )


@qsabench.benchmark()
def linear_backward(rows=16, cols=16):
    def control(x, w, upstream):
        return mx.vjp(lambda x, w: mx.maximum(x @ w, 0), (x, w), (upstream,))[1]

    def by_hand(x, w, upstream):
        inner = upstream * (x @ w > 0)
        return [inner @ w.T, x.T @ inner]

    def no_relu_mask(x, w, upstream):
        return [upstream @ w.T, x.T @ upstream]

    def first_row_of_upstream(x, w, upstream):
        return by_hand(x, w, upstream[:1])

    inputs = mx.random.uniform(shape=(rows, cols)), mx.random.uniform(shape=(cols, 8)), mx.ones((rows, 8))
    return labelled(inputs, control, [by_hand], [no_relu_mask, first_row_of_upstream])
