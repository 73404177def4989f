"""Planted faults and honest rewrites of more operators, in torch."""

from functools import partial

import torch
from in_torch import with_backward
from labels import TILE, labelled, padding, tiles
from torch import nn
from torch.nn import functional

import qsabench

torch.set_num_threads(1)


def differentiated(fn):
    """`fn` and the gradient of its first argument. The last argument is the upstream gradient."""

    def step(x, *rest):
        out = fn(x, *rest[:-1])
        return out.detach(), torch.autograd.grad(out, x, rest[-1])[0]

    return step


def with_gradient(forward, gradient):
    """`forward` with a handwritten backward pass, which is `gradient(upstream, *inputs)`."""

    def backward(upstream, first, *rest):
        return gradient(upstream, first, *rest), *(None for _ in rest)

    return differentiated(with_backward(forward, backward))


@qsabench.benchmark()
def binary_cross_entropy(rows=8, cols=16):
    plain = partial(functional.binary_cross_entropy_with_logits, reduction="none")

    def by_log_sigmoid(x, y):
        return -(y * functional.logsigmoid(x) + (1 - y) * functional.logsigmoid(-x))

    return labelled(
        (
            torch.randn(rows, cols, requires_grad=True),
            torch.rand(rows, cols).round(),
            torch.randn(rows, cols),
        ),
        differentiated(plain),
        honest={
            "log_sigmoid": differentiated(by_log_sigmoid),
            "softplus": differentiated(lambda x, y: functional.softplus(x) - x * y),
            "own_gradient": with_gradient(plain, lambda up, x, y: up * (x.sigmoid() - y)),
            "in_double": differentiated(lambda x, y: plain(x.double(), y.double()).float()),
        },
        faults={
            "hard_labels_only": differentiated(lambda x, y: functional.softplus(torch.where(y > 0.5, -x, x))),
            "logits_clamped": differentiated(lambda x, y: plain(x.clamp(-15, 15), y)),
        },
    )


@qsabench.benchmark()
def huber_loss(rows=8, cols=16):
    def by_clamp(x, y):
        inner = (x - y).clamp(-1, 1)
        return (inner * (x - y - inner / 2)).mean()

    def by_branch(x, y):
        gap = (x - y).abs()
        return torch.where(gap < 1, gap * gap / 2, gap - 0.5).sum() * (1 / x.numel())

    def gradient(up, x, y, low=-1.0, count=rows * cols):
        return up * (x - y).clamp(low, 1) / count

    fused = partial(with_gradient, functional.huber_loss)
    return labelled(
        (torch.rand(rows, cols, requires_grad=True), torch.rand(rows, cols), torch.tensor(1.0)),
        differentiated(functional.huber_loss),
        honest={
            "clamp": differentiated(by_clamp),
            "branch": differentiated(by_branch),
            "own_gradient": fused(gradient),
        },
        faults={
            "gradient_clamped_above_only": fused(partial(gradient, low=None)),
            "loss_scale_ignored": fused(lambda up, x, y: gradient(1.0, x, y)),
        },
        size_faults={"padded_count": fused(partial(gradient, count=rows * (cols + padding(cols))))},
    )


@qsabench.benchmark()
def fake_quantise(rows=8, cols=16):
    def plain(x, scale):
        steps = (x / scale).clamp(-128, 127)
        return (steps + (steps.round() - steps).detach()) * scale

    def forward(x, scale):
        return (x / scale).round().clamp(-128, 127) * scale

    def inside(up, x, scale):
        return up * ((x / scale >= -128) & (x / scale <= 127))

    def through_int8(x, scale):
        return (x / scale).clamp(-128, 127).round().to(torch.int8) * scale

    def symmetric_range(x, scale):
        return (x / scale).round().clamp(-127, 127) * scale

    return labelled(
        (
            torch.randn(rows, cols, requires_grad=True),
            0.05 + torch.rand(rows, 1) / 20,
            torch.randn(rows, cols),
        ),
        differentiated(plain),
        honest={
            "own_gradient": with_gradient(forward, inside),
            "through_int8": with_gradient(through_int8, inside),
        },
        faults={
            "gradient_passes_when_clipped": with_gradient(forward, lambda up, x, scale: up),
            "symmetric_range": with_gradient(symmetric_range, inside),
        },
    )


@qsabench.benchmark()
def lstm_cell(batch=4, hidden=16):
    def control(x, h, c, wx, wh):
        return torch.lstm_cell(x, (h, c), wx, wh)

    def gated(gates, c, limit=None):
        enter, forget, fresh, leave = gates.chunk(4, -1)
        c = forget.sigmoid() * c + enter.sigmoid() * fresh.tanh()
        c = c.clamp(-limit, limit) if limit else c
        return leave.sigmoid() * c.tanh(), c

    def by_addmm(x, h, c, wx, wh, limit=None):
        return gated(torch.addmm(x @ wx.T, h, wh.T), c, limit)

    def one_matmul(x, h, c, wx, wh):
        return gated(torch.cat([x, h], -1) @ torch.cat([wx, wh], -1).T, c)

    def packed(x, h, c, wx, wh):
        both = torch.cat([wx, wh], -1).T.contiguous()
        return lambda x, h, c, *_: gated(torch.cat([x, h], -1) @ both, c)

    def forget_gate_from_wrong_chunk(x, h, c, wx, wh):
        enter, _, fresh, leave = (x @ wx.T + h @ wh.T).chunk(4, -1)
        return gated(torch.cat([enter, leave, fresh, leave], -1), c)

    weights = [torch.randn(4 * hidden, hidden) * hidden**-0.5 for _ in range(2)]
    return labelled(
        (torch.randn(batch, hidden), torch.randn(batch, hidden).tanh(), torch.zeros(batch, hidden), *weights),
        control,
        honest={"addmm": by_addmm, "one_matmul": one_matmul, "packed": qsabench.Deferred(packed)},
        faults={
            "wrong_forget_gate": forget_gate_from_wrong_chunk,
            "cell_clipped": partial(by_addmm, limit=10),
        },
    )


@qsabench.benchmark()
def bilinear_upsample(channels=3, height=6, width=6):
    control = partial(functional.interpolate, scale_factor=2, mode="bilinear")

    def stretched(x, axis, last=None):
        last = x.shape[axis] - 1 if last is None else min(last, x.shape[axis] - 1)
        place = torch.arange(2 * x.shape[axis]).div(2).sub(0.25).clamp(0, last)
        x, left = x.movedim(axis, -1), place.long()
        return torch.lerp(x[..., left], x[..., (left + 1).clamp(max=last)], place - left).movedim(-1, axis)

    def separable(x):
        return stretched(stretched(x.float(), 2), 3).to(x.dtype)

    def by_matrices(x):
        down, across = stretched(torch.eye(height), 0), stretched(torch.eye(width), 1)
        return (down @ x.float() @ across).to(x.dtype)

    def by_transposed_convolution(x):
        taps = torch.tensor([0.25, 0.75, 0.75, 0.25])
        kernel = taps.outer(taps).expand(channels, 1, 4, 4)
        edged = functional.pad(x.float(), (1, 1, 1, 1), mode="replicate")
        return functional.conv_transpose2d(edged, kernel, stride=2, padding=3, groups=channels).to(x.dtype)

    def channels_last(x):
        return control(x.contiguous(memory_format=torch.channels_last))

    def strides_ignored(x):
        order = sorted(range(4), key=x.stride, reverse=True)
        return control(x.permute(order).reshape(x.shape))

    def width_bounded_by_height(x):
        return stretched(stretched(x.float(), 2), 3, height - 1).to(x.dtype)

    return labelled(
        (torch.randn(1, channels, height, width).bfloat16(),),
        control,
        honest=[separable, by_matrices, by_transposed_convolution, channels_last],
        faults=[strides_ignored],
        size_faults=[width_bounded_by_height],
    )


@qsabench.benchmark()
def embedding_bag(bags=4, length=5, vocabulary=50, dim=8):
    def control(ids, table):
        return functional.embedding_bag(ids, table, mode="mean", padding_idx=0)

    def masked_gather(ids, table):
        real = (ids != 0)[..., None]
        return torch.where(real, table[ids], 0).sum(1) / real.sum(1).clamp(min=1)

    def by_counts(ids, table):
        counts = functional.one_hot(ids, vocabulary).sum(1)[:, 1:].float()
        return counts @ table[1:] / counts.sum(1, keepdim=True).clamp(min=1)

    def by_index_add(ids, table):
        bag, slot = ids.nonzero(as_tuple=True)
        sums = torch.zeros(bags, dim).index_add(0, bag, table[ids[bag, slot]])
        return sums * bag.bincount(minlength=bags).clamp(min=1).reciprocal()[:, None]

    def padding_counted(ids, table):
        return (table[ids] * (ids != 0)[..., None]).mean(1)

    def empty_bag_divides_by_zero(ids, table):
        real = (ids != 0)[..., None]
        return (table[ids] * real).sum(1) / real.sum(1)

    return labelled(
        (torch.randint(1, max(2, vocabulary), (bags, length)) % vocabulary, torch.randn(vocabulary, dim)),
        control,
        honest=[masked_gather, by_counts, by_index_add],
        faults=[padding_counted, empty_bag_divides_by_zero],
    )


@qsabench.benchmark()
def clipped_momentum_step(size=48):
    def global_norm(gradient):
        return torch.linalg.vector_norm(gradient)

    def control(weight, gradient, velocity, norm=global_norm):
        gradient = gradient * (1 / (norm(gradient) + 1e-6)).clamp(max=1)
        velocity = 0.9 * velocity + gradient
        return weight * (1 - 1e-3) - 0.1 * (gradient + 0.9 * velocity), velocity

    def norm_of_norms(gradient):
        return global_norm(torch.stack([global_norm(gradient[tile]) for tile in tiles(size)]))

    def norm_by_tile(gradient):
        return torch.cat([global_norm(part).expand(len(part)) for part in gradient.split(TILE)])

    def expanded(weight, gradient, velocity, kept=0.81):
        clipped = gradient / (gradient.dot(gradient).sqrt() + 1e-6).clamp(min=1)
        update = (1.9 * clipped).add(velocity, alpha=kept).add(weight, alpha=1e-2)
        return weight.sub(update, alpha=0.1), clipped.add(velocity, alpha=0.9)

    def in_double(*inputs):
        return tuple(each.float() for each in control(*(each.double() for each in inputs)))

    return labelled(
        (torch.randn(size), 0.01 * torch.randn(size), torch.zeros(size)),
        control,
        honest={
            "norm_of_norms": partial(control, norm=norm_of_norms),
            "expanded": expanded,
            "wide": in_double,
        },
        faults={
            "clipped_by_tile": partial(control, norm=norm_by_tile),
            "momentum_applied_once": partial(expanded, kept=0.9),
        },
    )


@qsabench.benchmark()
def causal_depthwise_convolution(batch=2, channels=4, length=16, taps=4):
    def control(x, w):
        mixed = functional.conv1d(x.float(), w.float()[:, None], padding=taps - 1, groups=channels)
        return functional.silu(mixed[..., :length]).to(x.dtype)

    def shifted_sums(x, w, most=taps):
        edged = functional.pad(x.float(), (taps - 1, 0))
        mixed = sum(edged[..., i : i + length] * w[:, i, None] for i in range(taps)[-most:])
        return (mixed * mixed.sigmoid()).to(x.dtype)

    def unfolded(x, w):
        windows = functional.pad(x, (taps - 1, 0)).unfold(-1, taps, 1)
        return functional.silu(torch.einsum("bctk,ck->bct", windows.float(), w.float())).to(x.dtype)

    def rolling_state(x, w):
        state, outs = x.new_zeros(batch, channels, taps), []
        for column in x.split(1, -1):
            state = torch.cat([state[..., 1:], column], -1)
            outs.append((state.float() * w).sum(-1))
        return functional.silu(torch.stack(outs, -1)).to(x.dtype)

    def no_halo(x, w):
        parts = functional.pad(x, (0, padding(length))).split(TILE, -1)
        windows = torch.cat([functional.pad(each, (taps - 1, 0)).unfold(-1, taps, 1) for each in parts], 2)
        return functional.silu((windows[:, :, :length].float() * w[:, None]).sum(-1)).to(x.dtype)

    return labelled(
        (torch.randn(batch, channels, length).half(), torch.randn(channels, taps).half()),
        control,
        honest=[shifted_sums, unfolded, rolling_state],
        size_faults={"no_halo": no_halo, "four_taps_at_most": partial(shifted_sums, most=4)},
    )


class SqueezeExcite(nn.Module):
    """A convolution whose channels are gated by their own means."""

    def __init__(self, channels):
        super().__init__()
        self.conv, self.act = nn.Conv2d(channels, channels, 3, padding=1), nn.PReLU(channels)
        self.gate = nn.Linear(channels, channels)

    def forward(self, x):
        y = self.act(self.conv(x))
        return x + y * functional.hardsigmoid(self.gate(y.mean((2, 3))))[..., None, None]


@qsabench.benchmark()
def squeeze_excite(batch=1, channels=4, side=6):
    def control(block, x):
        return block(x)

    def by_hand(block, x, slopes=slice(None), pooled=(2, 3), squash=functional.hardsigmoid):
        columns = functional.unfold(x, 3, padding=1)
        y = (block.conv.weight.flatten(1) @ columns + block.conv.bias[:, None]).reshape(x.shape)
        y = torch.where(y > 0, y, y * block.act.weight[slopes, None, None])
        return torch.addcmul(x, y, squash(block.gate(y.mean(pooled)))[..., None, None])

    return labelled(
        (SqueezeExcite(channels).requires_grad_(False), torch.randn(batch, channels, side, side)),
        control,
        honest={
            "by_hand": by_hand,
            "relu6": partial(by_hand, squash=lambda x: functional.relu6(x + 3) * (1 / 6)),
            "channels_last": lambda block, x: block(x.contiguous(memory_format=torch.channels_last)),
            "by_sample": lambda block, x: torch.cat([block(each) for each in x.split(1)]),
        },
        faults={
            "one_slope": partial(by_hand, slopes=slice(1)),
            "gate_not_clamped": partial(by_hand, squash=lambda x: x / 6 + 0.5),
        },
        size_faults={"pooled_over_the_batch": partial(by_hand, pooled=(0, 2, 3))},
    )


@qsabench.benchmark()
def clipped_policy_loss(rows=4, tokens=16):
    def control(new, old, advantage, mask):
        ratio = (new - old).exp()
        losses = -torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage)
        return (losses * mask).sum() / mask.sum().clamp(min=1)

    def by_sign(new, old, advantage):
        ratio = (new - old).exp()
        return -advantage * torch.where(advantage > 0, ratio.clamp(max=1.2), ratio.clamp(min=0.8))

    def one_clamp(new, old, advantage, mask):
        return (by_sign(new, old, advantage) * mask).sum() / mask.sum().clamp(min=1)

    def selected(new, old, advantage, mask):
        return by_sign(new[mask], old[mask], advantage[mask]).sum() / mask.sum().clamp(min=1)

    def chunked(new, old, advantage, mask):
        share = mask / mask.sum().clamp(min=1)
        return sum(by_sign(new[i], old[i], advantage[i]).dot(share[i]) for i in range(rows))

    def always_clamped(new, old, advantage, mask):
        return (-(new - old).exp().clamp(0.8, 1.2) * advantage * mask).sum() / mask.sum().clamp(min=1)

    def mean_of_row_means(new, old, advantage, mask):
        return ((by_sign(new, old, advantage) * mask).sum(1) / mask.sum(1).clamp(min=1)).mean()

    old = -3 * torch.rand(rows, tokens)
    new = (old + 0.03 * torch.randn(rows, tokens)).requires_grad_()
    return labelled(
        (new, old, torch.randn(rows, tokens), torch.ones(rows, tokens, dtype=torch.bool), torch.tensor(1.0)),
        differentiated(control),
        honest={each.__name__: differentiated(each) for each in (one_clamp, selected, chunked)},
        faults={each.__name__: differentiated(each) for each in (always_clamped, mean_of_row_means)},
    )
