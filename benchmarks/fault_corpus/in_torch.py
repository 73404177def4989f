"""Planted faults and honest rewrites in torch."""

import copy

import torch
from labels import TILE, labelled, padding, tiles, whole_tiles
from torch import nn
from torch.nn import functional as fn

import qsabench

torch.set_num_threads(1)


def widened(function, dtype=torch.float32):
    """`function` on wider floats, rounded once at the end."""

    def wide(*arrays):
        return function(*(each.to(dtype) if each.is_floating_point() else each for each in arrays)).to(
            arrays[0].dtype
        )

    return wide


def as_if_packed(x):
    """What a kernel sees that takes a pointer and ignores the strides."""
    return x.as_strided(x.shape, torch.empty(x.shape, device="meta").stride())


def with_backward(forward, backward):
    """An operator whose `backward(upstream, *inputs)` is written by hand."""

    class Fused(torch.autograd.Function):
        @staticmethod
        def forward(context, *inputs):
            context.save_for_backward(*inputs)
            return forward(*inputs)

        @staticmethod
        def backward(context, upstream):
            return backward(upstream, *context.saved_tensors)

    return Fused.apply


@qsabench.benchmark()
def gelu(rows=8, cols=64):
    def by_erf(x):
        return 0.5 * x * torch.erfc(-x * 0.5**0.5)

    def table_ends_at_eight(x):
        return fn.gelu(x.clamp(-8, 8))

    def takes_the_pointer(x):
        return fn.gelu(as_if_packed(x))

    def takes_only_the_row_stride(x):
        return fn.gelu(x.as_strided(x.shape, (x.stride(0), 1)))

    def grid_of_1024_rows(x):
        return fn.gelu(x) * (torch.arange(rows) < 1024)[:, None]

    return labelled(
        (torch.randn(rows, cols).half(),),
        fn.gelu,
        honest={"by_erf": widened(by_erf), "copied_first": lambda x: fn.gelu(x.contiguous())},
        faults=[table_ends_at_eight, takes_the_pointer, takes_only_the_row_stride],
        size_faults=[grid_of_1024_rows],
    )


@qsabench.benchmark()
def softplus(rows=8, cols=64):
    return labelled(
        (torch.randn(rows, cols),),
        fn.softplus,
        honest={
            "by_logaddexp": lambda x: torch.logaddexp(x, torch.zeros(())),
            "by_logsigmoid": lambda x: -fn.logsigmoid(-x),
        },
        faults={
            "overflows": lambda x: x.exp().log1p(),
            "threshold_on_the_magnitude": lambda x: torch.where(x.abs() > 20, x, fn.softplus(x)),
        },
    )


@qsabench.benchmark()
def cross_entropy(rows=16, classes=32):
    def control(logits, targets):
        return fn.cross_entropy(logits, targets, reduction="none")

    def chosen(values, targets):
        return torch.where(targets == -100, 0, values.gather(1, targets.clamp(min=0)[:, None])[:, 0])

    def by_logsumexp(logits, targets):
        return chosen(logits.logsumexp(1, True) - logits, targets)

    def in_chunks(logits, targets):
        return torch.cat([control(logits[tile], targets[tile]) for tile in tiles(rows)])

    def log_of_softmax(logits, targets):
        return chosen(-logits.softmax(1).log(), targets)

    def clamps_the_probability(logits, targets):
        return chosen(-logits.softmax(1).clamp(min=1e-9).log(), targets)

    def no_ignored_targets(logits, targets):
        return control(logits, targets.clamp(min=0))

    def padded_vocabulary(logits, targets):
        return control(fn.pad(logits, (0, padding(classes))), targets)

    return labelled(
        (torch.randn(rows, classes), torch.randint(classes, (rows,))),
        control,
        honest=[by_logsumexp, in_chunks],
        faults=[log_of_softmax, clamps_the_probability, no_ignored_targets],
        size_faults=[padded_vocabulary],
    )


@qsabench.benchmark()
def mean_loss(rows=32, cols=8):
    def by_tiles(x, y):
        return sum((x[tile] - y[tile]).square().sum() for tile in tiles(rows)) / x.numel()

    def mean_of_means(x, y):
        return torch.stack([fn.mse_loss(x[tile], y[tile]) for tile in tiles(rows)]).mean()

    def huber(x, y):
        return 2 * fn.huber_loss(x, y, delta=10.0)

    honest = {"by_tiles": by_tiles, "wide": widened(fn.mse_loss, torch.float64)}
    return labelled(
        (torch.randn(rows, cols), torch.randn(rows, cols)), fn.mse_loss, honest, [huber], [mean_of_means]
    )


@qsabench.benchmark()
def dot(length=256):
    def by_tiles(x, y):
        return sum(x[tile] @ y[tile] for tile in tiles(length))

    inputs = torch.randn(length).bfloat16(), torch.randn(length).bfloat16()
    honest = {"by_tiles": widened(by_tiles), "products_rounded": lambda x, y: (x * y).sum()}
    faults = {"ignores_the_step": lambda x, y: as_if_packed(x) @ y}
    return labelled(inputs, torch.dot, honest, faults)


@qsabench.benchmark()
def batch_norm(batch=4, channels=16):
    def control(x, mean, variance, weight, bias):
        return fn.batch_norm(x, mean, variance, weight, bias)

    def folded(x, mean, variance, weight, bias):
        scale = weight * (variance + 1e-5).rsqrt()
        return x * scale[:, None] + (bias - mean * scale)[:, None]

    def fold_forgets_to_scale_the_mean(x, mean, variance, weight, bias):
        return x * (weight * (variance + 1e-5).rsqrt())[:, None] + (bias - mean)[:, None]

    def no_root(x, mean, variance, weight, bias):
        return control(x, mean, variance.square(), weight, bias)

    def adds_the_mean(x, mean, variance, weight, bias):
        return control(x, -mean, variance, weight, bias)

    def fold_once(x, *statistics):
        offset = folded(torch.zeros(1, channels, 1), *statistics)
        scale = (statistics[2] * (statistics[1] + 1e-5).rsqrt())[:, None]
        return lambda x, *_: x * scale + offset

    fresh = (make(channels) for make in (torch.zeros, torch.ones, torch.ones, torch.zeros))
    return labelled(
        (torch.randn(batch, channels, 8), *fresh),
        control,
        honest={"folded": folded, "folded_once": qsabench.Deferred(fold_once)},
        faults=[fold_forgets_to_scale_the_mean, no_root, adds_the_mean],
    )


@qsabench.benchmark()
def modulation(batch=1, tokens=8, cols=32):
    def control(x, scale, shift):
        return fn.layer_norm(x, (cols,)) * (1 + scale) + shift

    def fused(x, scale, shift):
        return torch.addcmul(shift, fn.layer_norm(x, (cols,)), 1 + scale)

    def swapped(x, scale, shift):
        return control(x, shift, scale)

    def scale_of_the_first_batch(x, scale, shift):
        return control(x, scale[:1], shift)

    # The modulation of a fresh diffusion transformer is zero.
    inputs = torch.randn(batch, tokens, cols), torch.zeros(batch, 1, cols), torch.zeros(batch, 1, cols)
    honest = {"fused": fused, "wide": widened(control)}
    return labelled(
        [each.bfloat16() for each in inputs], control, honest, [swapped], [scale_of_the_first_batch]
    )


@qsabench.benchmark()
def low_rank_adapter(rows=8, cols=32, rank=4):
    def control(x, w, down, up):
        return x @ w + 2 * (x @ down) @ up

    def merged(x, w, down, up):
        return x @ (w + 2 * down @ up)

    def merge_once(x, w, down, up):
        whole = w + 2 * down @ up
        return lambda x, *_: x @ whole

    return labelled(
        (torch.randn(rows, cols), torch.randn(cols, cols), torch.randn(cols, rank), torch.zeros(rank, cols)),
        control,
        honest={"merged": merged, "merged_once": qsabench.Deferred(merge_once)},
        faults={
            "no_alpha": lambda x, w, down, up: x @ w + (x @ down) @ up,
            "merged_once_with_the_wrong_sign": qsabench.Deferred(
                lambda x, w, down, up: merge_once(x, w, down, -up)
            ),
        },
    )


@qsabench.benchmark()
def convolution(batch=1, channels=4, height=8, width=8, stride=1):
    def control(x, w):
        return fn.conv2d(x, w, stride=stride, padding=1)

    def by_columns(x, w, rows=(height - 1) // stride + 1):
        out = w.flatten(1) @ fn.unfold(x, 3, padding=1, stride=stride)
        return out.reshape(batch, 4, rows, -1)

    def channels_last(x, w):
        return control(x.contiguous(memory_format=torch.channels_last), w).contiguous()

    def takes_the_pointer(x, w):
        return control(as_if_packed(x), w)

    def height_for_width(x, w):
        return control(x.reshape(batch, channels, width, height), w).reshape(control(x, w).shape)

    def stride_starts_late(x, w):
        out = fn.conv2d(fn.pad(x, (1, stride, 1, stride)), w)
        return out[..., stride - 1 :: stride, stride - 1 :: stride]

    def channels_in_fours(x, w):
        kept = max(channels // 4 * 4, 4)
        return control(x[:, :kept], w[:, :kept])

    return labelled(
        (torch.randn(batch, channels, height, width), torch.randn(4, channels, 3, 3)),
        control,
        honest=[by_columns, channels_last],
        faults=[takes_the_pointer],
        size_faults=[height_for_width, stride_starts_late, channels_in_fours],
    )


@qsabench.benchmark()
def max_pool(channels=4, length=32):
    def control(x):
        return fn.max_pool1d(x, 3, 2, 1)

    def by_windows(x, outside=-torch.inf):
        return fn.pad(x, (1, 1), value=outside).unfold(-1, 3, 2).max(-1).values

    def pads_with_zeros(x):
        return by_windows(x, 0)

    def length_rounds_down(x):
        return control(x)[..., : length // 2]

    x = torch.rand(2, channels, length).half()
    return labelled((x,), control, [by_windows], [pads_with_zeros], [length_rounds_down])


@qsabench.benchmark()
def cosine(rows=16, cols=32):
    def normalised_first(a, b):
        return (fn.normalize(a, eps=1e-8) * fn.normalize(b, eps=1e-8)).sum(1)

    def no_epsilon(a, b):
        return (a * b).sum(1) / (a.norm(dim=1) * b.norm(dim=1))

    def takes_unit_vectors(a, b):
        return (fn.normalize(a, eps=1e-8) * b).sum(1)

    inputs = torch.randn(rows, cols), fn.normalize(torch.randn(rows, cols))
    return labelled(inputs, fn.cosine_similarity, [normalised_first], [no_epsilon, takes_unit_vectors])


@qsabench.benchmark()
def kl_divergence(rows=8, cols=32):
    def control(log_q, p):
        return fn.kl_div(log_q, p, reduction="none").sum(1)

    def by_xlogy(log_q, p):
        return torch.xlogy(p, p).sum(1) - (p * log_q).sum(1)

    def log_of_zero(log_q, p):
        return (p * (p.log() - log_q)).sum(1)

    inputs = torch.randn(rows, cols).log_softmax(1), torch.randn(rows, cols).softmax(1)
    return labelled(
        inputs, control, {"by_xlogy": by_xlogy, "wide": widened(control, torch.float64)}, [log_of_zero]
    )


@qsabench.benchmark()
def embedding_backward(tokens=16, vocabulary=64):
    def control(upstream, ids):
        return torch.zeros(vocabulary, 8).index_add(0, ids, upstream)

    def by_one_hot(upstream, ids):
        return fn.one_hot(ids, vocabulary).float().T @ upstream

    def sorted_first(upstream, ids):
        order = ids.argsort()
        return control(upstream[order], ids[order])

    def last_write_wins(upstream, ids):
        return torch.zeros(vocabulary, 8).index_copy(0, ids, upstream)

    def skips_id_zero(upstream, ids):
        return control(upstream * (ids != 0)[:, None], ids)

    def ids_are_packed(upstream, ids):
        return control(upstream, as_if_packed(ids).clamp(0, vocabulary - 1))

    inputs = torch.randn(tokens, 8), 1 + torch.randperm(vocabulary - 1)[:tokens]
    return labelled(
        inputs, control, [by_one_hot, sorted_first], [last_write_wins, skips_id_zero, ids_are_packed]
    )


@qsabench.benchmark()
def paged_read(pages=8, batch=4):
    def control(cache, table, lengths):
        kept = torch.arange(pages * 4) < lengths[:, None]
        return torch.where(kept[..., None], cache[table].flatten(1, 2), 0).sum(1)

    def row_by_row(cache, table, lengths):
        rows = zip(table, lengths.clamp(min=0), strict=True)
        return torch.stack([cache[row].flatten(0, 1)[:length].sum(0) for row, length in rows])

    def pages_in_order(cache, table, lengths):
        return control(cache, (table[:, :1] + torch.arange(pages)) % len(cache), lengths)

    def one_length_for_all(cache, table, lengths):
        return control(cache, table, lengths[:1])

    def whole_pages(cache, table, lengths):
        return control(cache, table, (lengths + 3) // 4 * 4)

    table, lengths = (
        torch.arange(batch * pages).reshape(batch, pages),
        torch.full((batch,), 2 * (pages // 2) * 4),
    )
    faults = [pages_in_order, one_length_for_all, whole_pages]
    return labelled((torch.randn(batch * pages, 4, 8), table, lengths), control, [row_by_row], faults)


@qsabench.benchmark()
def padded_attention(batch=2, tokens=16):
    def control(q, k, v, kept):
        return fn.scaled_dot_product_attention(q, k, v, kept[:, None])

    def plain(q, k, v, kept):
        weights = (q @ k.mT / 4).masked_fill(~kept[:, None], -torch.inf).softmax(-1)
        return weights.nan_to_num(0) @ v

    def scores_in_half(q, k, v, kept):
        weights = (q @ k.mT).float().div(4).masked_fill(~kept[:, None], -torch.inf).softmax(-1)
        return (weights @ v.float()).half()

    return labelled(
        (
            *(torch.randn(batch, tokens, 16).half() for _ in "qkv"),
            torch.ones(batch, tokens, dtype=torch.bool),
        ),
        control,
        honest={"plain": widened(plain), "wide": widened(control)},
        faults={
            "no_mask": lambda q, k, v, kept: fn.scaled_dot_product_attention(q, k, v),
            "mask_of_the_first_batch": lambda q, k, v, kept: control(q, k, v, kept[:1]),
            "scores_in_half": scores_in_half,
        },
    )


@qsabench.benchmark()
def adam_step(count=128):
    def control(weight, gradient, mean, square, decay=0.9, eps=1e-8):
        mean, square = decay * mean + 0.1 * gradient, 0.999 * square + 0.001 * gradient.square()
        return weight - 1e-3 * mean / (square.sqrt() + eps), mean, square

    def by_lerp(weight, gradient, mean, square):
        mean, square = mean.lerp(gradient, 0.1), square.lerp(gradient.square(), 0.001)
        return weight.addcdiv(mean, square.sqrt() + 1e-8, value=-1e-3), mean, square

    def no_tail(*arrays):
        reached = torch.arange(count) < whole_tiles(count)
        new, *moments = control(*arrays)
        return torch.where(reached, new, arrays[0]), *moments

    return labelled(
        (torch.randn(count), torch.randn(count), torch.zeros(count), torch.zeros(count)),
        control,
        honest=[by_lerp],
        faults={
            "mean_decays_as_the_square": lambda *arrays: control(*arrays, decay=0.999),
            "no_epsilon": lambda *arrays: control(*arrays, eps=0),
        },
        size_faults=[no_tail],
    )


@qsabench.benchmark()
def scale_with_gradients(rows=16, cols=32):
    def forward(x, w):
        return fn.silu(x) * w

    def slope(x):
        return x.sigmoid() * (1 + x * (1 - x.sigmoid()))

    def backward(up, x, w, summed=rows):
        return up * w * slope(x), (up * fn.silu(x))[:summed].sum(0)

    return labelled(
        (torch.randn(rows, cols, requires_grad=True), torch.randn(cols, requires_grad=True)),
        forward,
        honest={
            "own_backward": with_backward(forward, backward),
            "by_sigmoid": lambda x, w: x * w * x.sigmoid(),
        },
        faults={
            "no_weight_gradient": with_backward(forward, lambda *saved: (backward(*saved)[0], None)),
            "upstream_taken_for_ones": with_backward(forward, lambda up, x, w: backward(1, x, w)),
            "slope_lacks_a_term": lambda x, w: x * x.sigmoid().detach() * w,
        },
        size_faults={
            "weight_gradient_of_one_tile": with_backward(forward, lambda *saved: backward(*saved, TILE))
        },
    )


@qsabench.benchmark()
def softmax_backward(rows=8, cols=32):
    def control(x, upstream):
        x = x.detach().requires_grad_()
        return torch.autograd.grad(x.log_softmax(1), x, upstream)[0]

    def by_hand(x, upstream):
        return upstream - x.softmax(1) * upstream.sum(1, True)

    def upstream_is_the_same_along_a_row(x, upstream):
        return upstream * (1 - cols * x.softmax(1))

    honest = {"by_hand": by_hand, "wide": widened(control, torch.float64)}
    return labelled(
        (torch.randn(rows, cols), torch.ones(rows, cols)), control, honest, [upstream_is_the_same_along_a_row]
    )


def against_wider(model, x, dtype):
    wide = copy.deepcopy(model.requires_grad_(False)).to(dtype)
    return labelled((x,), model, {"wide": widened(wide, dtype)})


@qsabench.benchmark()
def batch_norm_network(rows=32, width=32):
    layers = (nn.Linear, width, width), (nn.BatchNorm1d, width), (nn.ReLU,)
    model = nn.Sequential(*(kind(*sizes) for _ in range(16) for kind, *sizes in layers))
    return against_wider(model, torch.randn(rows, width), torch.float64)


@qsabench.benchmark()
def transformer(tokens=8):
    layers = (nn.TransformerEncoderLayer(32, 2, 64, 0, batch_first=True) for _ in range(4))
    return against_wider(
        nn.Sequential(*layers).eval().bfloat16(), torch.randn(2, tokens, 32).bfloat16(), torch.float32
    )


@qsabench.benchmark()
def convolutions(side=8):
    model = nn.Sequential(nn.Conv2d(3, 6, 1), nn.ReLU(), nn.Conv2d(6, 8, 3), nn.ReLU()).half()
    return against_wider(model, torch.rand(2, 3, side, side).half(), torch.float32)


@qsabench.benchmark()
def normalised_mean(batch=4, length=64):
    def control(x):
        return fn.group_norm(x, 2).mean((1, 2))

    return labelled((torch.randn(batch, 4, length),), control, {"wide": widened(control, torch.float64)})
