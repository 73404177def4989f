"""Planted faults and honest rewrites of more operators, in MLX."""

from functools import partial

import mlx.core as mx
import mlx.nn as nn
from labels import TILE, labelled, padding, tiles, whole_tiles

import qsabench

ROW = {"axis": -1, "keepdims": True}
LOG2_E = 1.4426950408889634


def normal(*shape, dtype=mx.float32, scale=1.0):
    return (mx.random.normal(shape) * scale).astype(dtype)


def wide(*arrays):
    return [each.astype(mx.float32) for each in arrays]


def scores_of(q, k):
    return (q @ k.swapaxes(-1, -2)) * q.shape[-1] ** -0.5


def online_softmax(scores, v, rescale_above=0.0):
    """softmax(scores) @ v a tile at a time. The running maximum moves when passed by `rescale_above`."""
    top, total, out = scores[..., :1], 0.0, 0.0
    for tile in tiles(scores.shape[-1]):
        seen = scores[..., tile].max(**ROW)
        new_top = mx.where(seen > top + rescale_above, seen, top)
        weights, fade = mx.exp(scores[..., tile] - new_top), mx.exp(top - new_top)
        total = total * fade + weights.sum(**ROW)
        out = out * fade + weights @ v[..., tile, :]
        top = new_top
    return out / total


@qsabench.benchmark()
def grouped_query_attention(batch=2, kv_heads=1, group=4, keys=32, dim=16):
    def control(q, k, v):
        return mx.fast.scaled_dot_product_attention(*wide(q, k, v), scale=dim**-0.5).astype(q.dtype)

    def repeated_heads(q, k, v):
        return control(q, mx.repeat(k, group, axis=1), mx.repeat(v, group, axis=1))

    def group_as_rows(q, k, v):
        return control(q.reshape(batch, kv_heads, group, dim), k, v).reshape(q.shape)

    def split_keys(q, k, v):
        rows, k, v = wide(q.reshape(batch, kv_heads, group, dim), k, v)
        parts = [(scores_of(rows, k[:, :, tile]), v[:, :, tile]) for tile in tiles(keys)]
        outs = mx.stack([mx.softmax(scores, axis=-1) @ values for scores, values in parts])
        shares = mx.softmax(mx.stack([mx.logsumexp(scores, **ROW) for scores, _ in parts]), axis=0)
        return (outs * shares).sum(0).reshape(q.shape).astype(q.dtype)

    def maximum_starts_at_zero(q, k, v):
        rows, k, v = wide(q.reshape(batch, kv_heads, group, dim), k, v)
        scores = scores_of(rows, k)
        weights = mx.exp(scores - mx.maximum(scores.max(**ROW), 0)).astype(q.dtype).astype(mx.float32)
        return (weights @ v / weights.sum(**ROW)).reshape(q.shape).astype(q.dtype)

    def head_by_remainder(q, k, v):
        return control(q, mx.tile(k, (1, group, 1, 1)), mx.tile(v, (1, group, 1, 1)))

    def padded_keys_attended(q, k, v):
        widths = [(0, 0), (0, 0), (0, padding(keys)), (0, 0)]
        return control(q, mx.pad(k, widths), mx.pad(v, widths))

    cache = [normal(batch, kv_heads, keys, dim, dtype=mx.float16) for _ in "kv"]
    return labelled(
        (normal(batch, kv_heads * group, 1, dim, dtype=mx.float16), *cache),
        control,
        honest=[repeated_heads, group_as_rows, split_keys],
        faults=[maximum_starts_at_zero],
        size_faults=[head_by_remainder, padded_keys_attended],
    )


@qsabench.benchmark()
def sliding_window_attention(tokens=24, window=24, dim=16):
    position = mx.arange(tokens)
    behind = position[:, None] - position

    def control(q, k, v, reach=window, fill=-mx.inf):
        scores = mx.where((behind >= 0) & (behind < reach), scores_of(q, k), fill)
        return mx.softmax(scores, axis=-1) @ v

    def fused(q, k, v):
        heads = (each[None, None] for each in (q, k, v))
        mask = (behind >= 0) & (behind < window)
        return mx.fast.scaled_dot_product_attention(*heads, scale=dim**-0.5, mask=mask)[0, 0]

    def skips_far_tiles(q, k, v):
        outs = []
        for tile in tiles(tokens):
            near = slice(max(0, tile.start - window + 1), tile.stop)
            kept = (behind[tile, near] >= 0) & (behind[tile, near] < window)
            outs.append(mx.softmax(mx.where(kept, scores_of(q[tile], k[near]), -mx.inf), axis=-1) @ v[near])
        return mx.concatenate(outs)

    def maximum_before_the_mask(q, k, v):
        scores = scores_of(q, k)
        weights = mx.exp(scores - scores.max(**ROW)) * ((behind >= 0) & (behind < window))
        return weights @ v / weights.sum(**ROW)

    return labelled(
        tuple(normal(tokens, dim) for _ in "qkv"),
        control,
        honest={"fused": fused, "skips_far_tiles": skips_far_tiles, "compiled": mx.compile(control)},
        faults={"maximum_before_the_mask": maximum_before_the_mask},
        size_faults={"window_one_too_wide": partial(control, reach=window + 1)},
    )


@qsabench.benchmark()
def capped_attention(tokens=32, dim=16):
    cap = 50.0

    def attend(q, k, v, squash=mx.tanh, combine=lambda scores, v: mx.softmax(scores, axis=-1) @ v):
        scores = cap * squash(scores_of(*wide(q, k)) / cap)
        return combine(scores, v.astype(mx.float32)).astype(q.dtype)

    def in_base_two(scores, v):
        weights = mx.power(2.0, (scores - scores.max(**ROW)) * LOG2_E)
        return weights @ v * mx.reciprocal(weights.sum(**ROW))

    return labelled(
        tuple(normal(2, tokens, dim, dtype=mx.bfloat16, scale=0.7) for _ in "qkv"),
        attend,
        honest={
            "online": partial(attend, combine=online_softmax),
            "lazy_rescale": partial(attend, combine=partial(online_softmax, rescale_above=8.0)),
            "base_two": partial(attend, combine=in_base_two),
            "tanh_by_sigmoid": partial(attend, squash=lambda x: 2 * mx.sigmoid(2 * x) - 1),
        },
        faults={
            "cap_dropped": partial(attend, squash=lambda x: x),
            "cubic_tanh": partial(attend, squash=lambda x: x - x**3 / 3),
        },
    )


@qsabench.benchmark()
def alibi_scores(heads=4, queries=16, past=0, dim=8):
    keys = queries + past
    usual = 2.0 ** (-8 * mx.arange(1, heads + 1) / heads)

    def distance(offset=past):
        return mx.abs(mx.arange(queries)[:, None] + offset - mx.arange(keys))

    def control(q, k, slopes, offset=past):
        return scores_of(q, k) - slopes[:, None, None] * distance(offset)

    def by_einsum(q, k, slopes):
        return mx.einsum("hqd,hkd->hqk", q * dim**-0.5, k) - mx.einsum("h,qk->hqk", slopes, distance() * 1.0)

    def by_addmm(q, k, slopes):
        return mx.addmm(slopes[:, None, None] * distance(), q, k.swapaxes(1, 2), dim**-0.5, -1.0)

    def with_table(q, k, slopes):
        table = slopes[:, None, None] * distance()
        mx.eval(table)
        return lambda q, k, _: scores_of(q, k) - table

    def slopes_from_the_first(q, k, slopes):
        return control(q, k, slopes[0] ** mx.arange(1, heads + 1))

    return labelled(
        (normal(heads, queries, dim), normal(heads, keys, dim), usual),
        control,
        honest={"einsum": by_einsum, "addmm": by_addmm, "table": qsabench.Deferred(with_table)},
        faults=[slopes_from_the_first],
        size_faults={"cache_offset_forgotten": partial(control, offset=0)},
    )


@qsabench.benchmark()
def expert_combine(tokens=16, experts=8, dim=16):
    def control(x, w, ids, gates):
        return ((x[:, None, None] @ w[ids]).squeeze(2) * gates[..., None]).sum(1)

    def gathered(x, w, ids, gates):
        return (gates[:, None] @ mx.gather_mm(x[:, None, None], w, rhs_indices=ids).squeeze(2)).squeeze(1)

    def dense(x, w, ids, gates, capacity=None):
        chosen = ids[..., None] == mx.arange(experts)
        shares = (chosen * gates[..., None]).sum(1)
        if capacity:
            shares = shares * (mx.cumsum(chosen.sum(1), axis=0) <= capacity)
        return mx.einsum("te,etd->td", shares, x @ w)

    def sorted_by_expert(x, w, ids, gates):
        order = mx.argsort(ids.flatten())
        rows = (x[order // 2, None] @ w[ids.flatten()[order]]).squeeze(1) * gates.flatten()[order, None]
        return mx.zeros_like(x).at[order // 2].add(rows)

    def renormalised_gates(x, w, ids, gates):
        return control(x, w, ids, gates / gates.sum(**ROW))

    ids = mx.argsort(normal(tokens, experts), axis=-1)[:, mx.arange(2) % experts]
    gates = mx.softmax(normal(tokens, 2), axis=-1)
    return labelled(
        (normal(tokens, dim), normal(experts, dim, dim, scale=dim**-0.5), ids, gates),
        control,
        honest=[gathered, dense, sorted_by_expert],
        faults={
            "renormalised_gates": renormalised_gates,
            "tokens_dropped_at_capacity": partial(dense, capacity=max(1, tokens * 3 // 4)),
        },
    )


@qsabench.benchmark()
def selective_scan(steps=16, channels=4, states=4):
    def control(x, dt, a_log, b, c, first, softplus=nn.softplus, restart=False):
        delta, state, outs = softplus(dt), first, []
        for t in range(steps):
            if restart and t % TILE == 0:
                state = first
            state = mx.exp(-delta[t, :, None] * mx.exp(a_log)) * state + (delta[t] * x[t])[:, None] * b[t]
            outs.append(state @ c[t])
        return mx.stack(outs)

    def terms(x, dt, a_log, b):
        delta = nn.softplus(dt)
        return -delta[..., None] * mx.exp(a_log), (delta * x)[..., None] * b[:, None]

    def associative(x, dt, a_log, b, c, first):
        log_decay, added = terms(x, dt, a_log, b)
        decay, hop = mx.exp(log_decay), 1
        while hop < steps:
            added = mx.concatenate([added[:hop], added[hop:] + decay[hop:] * added[:-hop]])
            decay = mx.concatenate([decay[:hop], decay[hop:] * decay[:-hop]])
            hop *= 2
        return mx.einsum("tcs,ts->tc", added + decay * first, c)

    def discretised_first(x, dt, a_log, b, c, first):
        log_decay, added = terms(x, dt, a_log, b)
        held = [first]
        for t in range(steps):
            held.append(mx.exp(log_decay[t]) * held[-1] + added[t])
        return (mx.stack(held[1:]) * c[:, None]).sum(-1)

    def divides_by_the_decay(x, dt, a_log, b, c, first):
        log_decay, added = terms(x, dt, a_log, b)
        decay = mx.cumprod(mx.exp(log_decay), axis=0)
        return ((first + mx.cumsum(added / decay, axis=0)) * decay * c[:, None]).sum(-1)

    def first_state_ignored(x, dt, a_log, b, c, first):
        return control(x, dt, a_log, b, c, mx.zeros_like(first))

    x, dt, b, c = (normal(steps, width) for width in (channels, channels, states, states))
    return labelled(
        (x, dt, normal(channels, states, scale=0.3), b, c, mx.zeros((channels, states))),
        control,
        honest={
            "associative": associative,
            "discretised": discretised_first,
            "compiled": mx.compile(control),
        },
        faults=[divides_by_the_decay, first_state_ignored],
        size_faults={"state_lost_between_chunks": partial(control, restart=True)},
    )


@qsabench.benchmark()
def group_norm(batch=2, pixels=16, groups=2, width=4):
    within = {"axis": (1, 3), "keepdims": True}

    def two_passes(x):
        return x.mean(**within), x.var(**within)

    def control(x, w, b, moments=two_passes):
        grouped = x.astype(mx.float32).reshape(batch, pixels, groups, width)
        mean, variance = moments(grouped)
        return (((grouped - mean) * mx.rsqrt(variance + 1e-5)).reshape(x.shape) * w + b).astype(x.dtype)

    def merged_channels(x):
        means = x.mean(1, keepdims=True)
        return means.mean(**ROW), x.var(1, keepdims=True).mean(**ROW) + means.var(**ROW)

    def by_layer_norm(x, w, b):
        rows = x.astype(mx.float32).reshape(batch, pixels, groups, width).swapaxes(1, 2)
        normed = mx.fast.layer_norm(rows.flatten(2), None, None, 1e-5).reshape(rows.shape)
        return (normed.swapaxes(1, 2).reshape(x.shape) * w + b).astype(x.dtype)

    def moments_stored_in_half(x):
        return tuple(each.astype(mx.float16).astype(mx.float32) for each in two_passes(x))

    def weight_by_group(x, w, b):
        return control(x, mx.repeat(w[::width], width), b)

    def tail_left_out(x):
        return two_passes(x[:, : max(1, whole_tiles(pixels))])

    channels = groups * width
    x = normal(batch, pixels, channels, dtype=mx.float16)
    return labelled(
        (x, mx.ones(channels, x.dtype), mx.zeros(channels, x.dtype)),
        control,
        honest={
            "merged_channels": partial(control, moments=merged_channels),
            "by_layer_norm": by_layer_norm,
            "compiled": mx.compile(control),
        },
        faults={
            "weight_by_group": weight_by_group,
            "moments_stored_in_half": partial(control, moments=moments_stored_in_half),
        },
        size_faults={"tail_left_out": partial(control, moments=tail_left_out)},
    )


@qsabench.benchmark()
def dequantise_nibbles(rows=8, groups=2, group_bytes=8):
    def codes_of(packed):
        return mx.stack([packed & 15, packed >> 4], axis=-1).reshape(rows, groups, -1)

    def control(packed, scales, zeros):
        centred = codes_of(packed).astype(scales.dtype) - zeros[..., None].astype(scales.dtype)
        return centred * scales[..., None]

    def by_table(packed, scales, zeros):
        table = (mx.arange(16) - zeros[..., None].astype(mx.int32)).astype(scales.dtype) * scales[..., None]
        return mx.take_along_axis(table, codes_of(packed).astype(mx.int32), axis=-1)

    def by_exponent_bits(packed, scales, zeros):
        shifted = (codes_of(packed).astype(mx.uint16) | 0x6400).view(mx.float16)
        return (shifted - (zeros[..., None].astype(mx.float16) + 1024)) * scales[..., None]

    def as_scale_and_bias(packed, scales, zeros):
        step = scales[..., None].astype(mx.float32)
        return (codes_of(packed) * step - zeros[..., None] * step).astype(scales.dtype)

    def zero_point_of_first_group(packed, scales, zeros):
        return control(packed, scales, zeros[:, :1])

    def sign_of_scale_lost(packed, scales, zeros):
        return control(packed, mx.abs(scales), zeros)

    packed = mx.random.randint(0, 256, (rows, groups * group_bytes)).astype(mx.uint8)
    scales = mx.random.uniform(0.01, 0.1, (rows, groups)).astype(mx.float16)
    return labelled(
        (packed, scales, mx.full((rows, groups), 8, mx.uint8)),
        control,
        honest=[by_table, by_exponent_bits, as_scale_and_bias],
        faults=[zero_point_of_first_group, sign_of_scale_lost],
    )


@qsabench.benchmark()
def patch_embedding(batch=1, down=3, across=3, patch=2, dim=8):
    def control(image, w):
        return mx.conv2d(image, w, stride=patch).reshape(batch, -1, dim)

    def patches(image, grid=(down, across)):
        cut = image.reshape(batch, grid[0], patch, grid[1], patch, 3)
        return cut.swapaxes(2, 3).reshape(batch, down * across, -1)

    def by_matmul(image, w):
        return patches(image) @ w.flatten(1).T

    def by_einsum(image, w):
        cut = image.reshape(batch, down, patch, across, patch, 3)
        return mx.einsum("bypxqc,dpqc->byxd", cut, w).reshape(batch, -1, dim)

    def grid_swapped(image, w):
        return patches(image, (across, down)) @ w.flatten(1).T

    def batch_offset_missing(image, w):
        return by_matmul(mx.broadcast_to(image[:1], image.shape), w)

    def pixels_clamped(image, w):
        return by_matmul(mx.clip(image, 0, 1), w)

    weight = normal(dim, patch, patch, 3, scale=0.3)
    packed = mx.contiguous(weight.flatten(1).T)
    mx.eval(packed)
    return labelled(
        (mx.random.uniform(shape=(batch, down * patch, across * patch, 3)), weight),
        control,
        honest={"matmul": by_matmul, "einsum": by_einsum, "packed": lambda image, _: patches(image) @ packed},
        faults=[pixels_clamped],
        size_faults=[grid_swapped, batch_offset_missing],
    )


class ScaledBlock(nn.Module):
    """A residual MLP block with a learned scale on its branch."""

    def __init__(self, dim):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(dim), nn.Linear(dim, 2 * dim), nn.Linear(2 * dim, dim)
        self.gain = mx.full((dim,), 0.5)

    def __call__(self, x):
        return x + self.gain * self.down(nn.gelu(self.up(self.norm(x))))


@qsabench.benchmark()
def deep_scaled_mlp(rows=4, dim=32, depth=8):
    def control(model, x):
        return model(x)

    def by_hand(model, x, bias=True, stream=mx.float16):
        x = x.astype(stream)
        for block in model.layers:
            normed = mx.fast.layer_norm(x, block.norm.weight, block.norm.bias if bias else None, 1e-5)
            hidden = nn.gelu(mx.addmm(block.up.bias, normed.astype(mx.float16), block.up.weight.T))
            x = x + block.gain * mx.addmm(block.down.bias, hidden, block.down.weight.T)
        return x.astype(mx.float16)

    def folded_gain(model, x):
        held = [(each.down.weight.T * each.gain, each.down.bias * each.gain) for each in model.layers]
        mx.eval(held)

        def forward(model, x):
            for block, (weight, bias) in zip(model.layers, held, strict=True):
                x = x + mx.addmm(bias, nn.gelu(block.up(block.norm(x))), weight)
            return x

        return forward

    def gain_of_first_block(model, x):
        for block in model.layers:
            x = x + model.layers[0].gain * block.down(nn.gelu(block.up(block.norm(x))))
        return x

    model = nn.Sequential(*(ScaledBlock(dim) for _ in range(depth)))
    model.set_dtype(mx.float16)
    return labelled(
        (model, normal(rows, dim, dtype=mx.float16)),
        control,
        honest={
            "by_hand": by_hand,
            "wide_stream": partial(by_hand, stream=mx.float32),
            "folded_gain": qsabench.Deferred(folded_gain),
            "row_by_row": lambda model, x: mx.stack([model(row) for row in x]),
        },
        faults={"norm_bias_dropped": partial(by_hand, bias=False), "one_gain": gain_of_first_block},
    )


@qsabench.benchmark()
def preference_loss(pairs=16):
    def step_of(loss):
        def step(chosen, rejected, upstream):
            (value,), gradients = mx.vjp(lambda a, b: loss(0.1 * (a - b)), [chosen, rejected], [upstream])
            return value, gradients

        return step

    def plain(margin):
        return mx.logaddexp(0, -margin)

    def with_gradient(rule):
        loss = mx.custom_function(plain)
        loss.vjp(lambda margin, upstream, _: rule(margin, upstream))
        return step_of(loss)

    chosen, rejected = (normal(pairs, scale=5.0) - 40 for _ in range(2))
    return labelled(
        (chosen, rejected, mx.ones(pairs)),
        step_of(plain),
        honest={
            "log_sigmoid": step_of(lambda margin: -nn.log_sigmoid(margin)),
            "compiled": mx.compile(step_of(plain)),
            "own_gradient": with_gradient(lambda margin, upstream: -upstream * mx.sigmoid(-margin)),
        },
        faults={
            "log_of_sigmoid": step_of(lambda margin: -mx.log(mx.maximum(mx.sigmoid(margin), 1e-7))),
            "first_upstream": with_gradient(lambda margin, upstream: -upstream[0] * mx.sigmoid(-margin)),
        },
    )
