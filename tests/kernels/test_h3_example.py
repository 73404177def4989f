"""examples/minimax_h3.py, on a small block with the names and the maths of mlx-vlm's."""

import runpy

import mlx.core as mx
import mlx.nn as nn
import pytest

from qsabench.kernels.probe import noise

WIDTH, HEADS, HEAD_WIDTH, ROTATED, HIDDEN, TOKENS = 64, 3, 16, 12, 48, 7


def module(**children):
    made = nn.Module()
    for name, child in children.items():
        setattr(made, name, child)
    return made


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm1, self.norm2 = nn.RMSNorm(WIDTH), nn.RMSNorm(WIDTH)
        self.attn = module(
            **{f"to_{name}": nn.Linear(WIDTH, HEADS * HEAD_WIDTH, bias=False) for name in "qkv"},
            **{f"norm_{name}": nn.RMSNorm(HEAD_WIDTH) for name in "qk"},
            to_out=[nn.Linear(HEADS * HEAD_WIDTH, WIDTH, bias=False)],
            heads=HEADS,
            scale=HEAD_WIDTH**-0.5,
        )
        up = module(proj=nn.Linear(WIDTH, 2 * HIDDEN, bias=False))
        self.ff = module(net=[up, nn.Identity(), nn.Linear(HIDDEN, WIDTH, bias=False)])

    def __call__(self, x, modulation, index, tables, mask):
        shift, scale, gate = (table[index] for table in modulation[:3])
        y, attn, (cos, sin) = (
            self.norm1(x) * (1 + scale) + shift,
            self.attn,
            (table[:, None] for table in tables),
        )
        q, k, v = (attn[f"to_{name}"](y).reshape(*x.shape[:2], HEADS, -1) for name in "qkv")

        def turned(y):
            a, b, rest = mx.split(y, [ROTATED // 2, ROTATED], axis=-1)
            pairs = mx.concatenate([a, b], -1) * cos + mx.concatenate([-b, a], -1) * sin
            return mx.concatenate([pairs, rest], -1)

        operands = (y.swapaxes(1, 2) for y in (turned(attn.norm_q(q)), turned(attn.norm_k(k)), v))
        y = mx.fast.scaled_dot_product_attention(*operands, scale=attn.scale, mask=mask)
        x = x + gate * attn.to_out[0](y.swapaxes(1, 2).flatten(2))
        shift, scale, gate = (table[index] for table in modulation[3:])
        value, gates = mx.split(self.ff.net[0].proj(self.norm2(x) * (1 + scale) + shift), 2, axis=-1)
        return x + gate * self.ff.net[2](value * nn.silu(gates))


@pytest.mark.parametrize(
    ("options", "masked", "least", "most"),
    [
        ({}, True, 0, 1e-5),
        ({"int8": True}, True, 1e-3, 0.03),
        ({"int8_attention": True}, False, 0, 1e-5),
        ({"int8_attention": "always"}, True, 0, 1e-5),
        ({"int8_attention": "always"}, False, 1e-3, 0.02),
    ],
    ids=str,
)
def test_the_patch_keeps_the_blocks_update(options, masked, least, most, pytestconfig, unfused):
    with mx.stream(mx.cpu):
        mx.random.seed(0)
        model, x = module(transformer_blocks=[Block()]), noise((2, TOKENS, WIDTH), mx.float32, 0)
        angles = mx.tile(noise((TOKENS, ROTATED // 2), mx.float32, 1), 2)
        modulation, index = (
            [noise((3, WIDTH), mx.float32, seed) for seed in range(2, 8)],
            mx.arange(TOKENS) % 3,
        )
        inputs = (
            x,
            modulation,
            index,
            (mx.cos(angles), mx.sin(angles)),
            index[:, None] == index if masked else None,
        )
        stock = model.transformer_blocks[0](*inputs)
        runpy.run_path(str(pytestconfig.rootpath / "examples/minimax_h3.py"))["patch"](model, **options)
        error = mx.linalg.norm(model.transformer_blocks[0](*inputs) - stock) / mx.linalg.norm(stock - x)
        assert least <= error < most
