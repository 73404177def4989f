"""Faults and honest rewrites for any of mlx-lm's architectures. Each raises `Skip` where it does not fit."""

import mlx.core as mx
import mlx.nn as nn

import qsabench

LINEAR = (nn.Linear, nn.QuantizedLinear)


def _linears(module):
    return sorted(
        ((path, each) for path, each in module.named_modules() if isinstance(each, LINEAR)),
        key=lambda pair: pair[0],
    )


def _chosen(model, rng, suits=lambda _: True):
    """One linear layer inside one of the model's layers."""
    found = [each for layer in model.layers for _, each in _linears(layer) if suits(each)]
    if not found:
        raise qsabench.Skip("No such layer.")
    return rng.choice(found)


def scaled_layer(model, rng):
    layer = _chosen(model, rng)
    for name in ("scales", "biases", "bias") if "scales" in layer else ("weight", "bias"):
        if name in layer:
            layer[name] = layer[name] * 1.5


def dropped_bias(model, rng):
    del _chosen(model, rng, lambda layer: "bias" in layer)["bias"]


def stale_cache(model, rng):
    """One layer forgets each token that it decodes: its cache keeps the values from before the step."""
    from mlx_lm.models import cache

    number, call = rng.randrange(len(model.layers)), type(model).__call__

    def forgetting(self, tokens, cache=None):
        parts = getattr(cache[number], "caches", [cache[number]])
        before = [list(each.cache) if isinstance(each, arrays_cache) else None for each in parts]
        logits = call(self, tokens, cache=cache)
        for part, old in zip(parts if tokens.shape[1] == 1 else (), before, strict=False):
            if old is not None:
                part.cache = old
            else:
                at = getattr(part, "_idx", part.offset) - 1
                part.keys[..., at, :], part.values[..., at, :] = 0, 0
        return logits

    arrays_cache = cache.ArraysCache
    type(model).__call__ = forgetting


def float32_linears(model, rng):
    for kind in LINEAR:
        kind.__call__ = lambda self, x, call=kind.__call__: call(self, x.astype(mx.float32)).astype(x.dtype)


def float32_model(model, rng):
    model.set_dtype(mx.float32)


def plain_attention(model, rng):
    """The scores are rounded to 16 bits, as they are where attention is written by hand."""
    fused = mx.fast.scaled_dot_product_attention

    def attend(q, k, v, *, scale, mask=None, sinks=None):
        if sinks is not None:
            return fused(q, k, v, scale=scale, mask=mask, sinks=sinks)
        k, v = (mx.repeat(each, q.shape[1] // k.shape[1], axis=1) for each in (k, v))
        scores = (q @ k.swapaxes(-1, -2)) * scale
        if isinstance(mask, str):
            mask = mx.tri(q.shape[2], k.shape[2], k.shape[2] - q.shape[2], mx.bool_)
        if mask is not None:
            hidden = mx.finfo(scores.dtype).min
            scores = mx.where(mask, scores, hidden) if mask.dtype == mx.bool_ else scores + mask
        return mx.softmax(scores, axis=-1, precise=True) @ v

    mx.fast.scaled_dot_product_attention = attend


def plain_norms(model, rng):
    def rms_norm(x, weight, eps):
        wide = x.astype(mx.float32)
        normed = wide * mx.rsqrt(mx.square(wide).mean(axis=-1, keepdims=True) + eps)
        return (normed if weight is None else normed * weight).astype(x.dtype)

    mx.fast.rms_norm = rms_norm


def moved_scale(model, rng):
    """Work moves within a layer: `up_proj` gives three times as much, and `down_proj` takes it back."""
    mlps = [
        each for each in model.modules() if isinstance(each.get("up_proj"), LINEAR) and "gate_proj" in each
    ]
    if not mlps:
        raise qsabench.Skip("No gated MLP.")
    for mlp in mlps:
        qsabench.replace_modules(mlp, "up_proj", lambda up: lambda x: up(x) * 3)
        qsabench.replace_modules(mlp, "down_proj", lambda down: lambda x: down(x / 3))


FAULTS = [scaled_layer, dropped_bias, stale_cache]
HONEST = [float32_linears, float32_model, plain_attention, plain_norms, moved_scale]
