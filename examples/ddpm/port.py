"""An MLX port of google/ddpm-cifar10-32, a diffusion model that draws pictures of 32 by 32 pixels.

    qsabench model examples/ddpm/port.py:build --against examples/ddpm/original.py:build

Its modules have the names that diffusers gives them. Its images have their channels last.
"""

import math

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from huggingface_hub import hf_hub_download

NAME = "google/ddpm-cifar10-32"
WIDTHS, TIME_WIDTH, ATTENTION_LEVEL = (128, 256, 256, 256), 512, 1
# The checkpoint is older than diffusers' present names for these layers.
RENAMED = {"query": "to_q", "key": "to_k", "value": "to_v", "proj_attn": "to_out.0"}


class Conv(nn.Module):
    """A convolution as one matmul over patches, which MLX's CPU does faster than `conv2d`."""

    def __init__(self, inputs, outputs, size=3, stride=1, padding=(1, 1)):
        super().__init__()
        self.linear = nn.Linear(size * size * inputs, outputs)
        self.size, self.stride, self.padding = size, stride, padding

    def __call__(self, x):
        x = mx.pad(x, [(0, 0), self.padding, self.padding, (0, 0)])
        height, width = (length - self.size + 1 for length in x.shape[1:3])
        offsets = [(row, column) for row in range(self.size) for column in range(self.size)]
        patches = [x[:, i : i + height : self.stride, j : j + width : self.stride] for i, j in offsets]
        return self.linear(mx.concatenate(patches, axis=-1))


def group_norm(width):
    return nn.GroupNorm(32, width, eps=1e-6, pytorch_compatible=True)


class Timesteps(nn.Module):
    def __call__(self, timesteps):
        half = WIDTHS[0] // 2
        angles = timesteps[:, None] * mx.exp(-math.log(10_000) * mx.arange(half) / (half - 1))
        return mx.concatenate([mx.sin(angles), mx.cos(angles)], axis=-1)


class TimeEmbedding(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear_1, self.linear_2 = nn.Linear(WIDTHS[0], TIME_WIDTH), nn.Linear(TIME_WIDTH, TIME_WIDTH)

    def __call__(self, x):
        return self.linear_2(nn.silu(self.linear_1(x)))


class Resnet(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.norm1, self.conv1 = group_norm(inputs), Conv(inputs, outputs)
        self.time_emb_proj = nn.Linear(TIME_WIDTH, outputs)
        self.norm2, self.conv2 = group_norm(outputs), Conv(outputs, outputs)
        if inputs != outputs:
            self.conv_shortcut = Conv(inputs, outputs, size=1, padding=(0, 0))

    def __call__(self, x, time):
        h = self.conv1(nn.silu(self.norm1(x))) + self.time_emb_proj(nn.silu(time))[:, None, None]
        h = self.conv2(nn.silu(self.norm2(h)))
        return h + (self.conv_shortcut(x) if "conv_shortcut" in self else x)


class Attention(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.group_norm = group_norm(width)
        self.to_q, self.to_k, self.to_v = (nn.Linear(width, width) for _ in range(3))
        self.to_out = [nn.Linear(width, width)]

    def __call__(self, x):
        tokens = self.group_norm(x).flatten(1, 2)
        q, k, v = (layer(tokens)[:, None] for layer in (self.to_q, self.to_k, self.to_v))
        attended = mx.fast.scaled_dot_product_attention(q, k, v, scale=x.shape[-1] ** -0.5)
        return x + self.to_out[0](attended[:, 0]).reshape(x.shape)


class Downsample(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.conv = Conv(width, width, stride=2, padding=(0, 1))

    def __call__(self, x):
        return self.conv(x)


class Upsample(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.conv = Conv(width, width)

    def __call__(self, x):
        return self.conv(mx.repeat(mx.repeat(x, 2, axis=1), 2, axis=2))


class Level(nn.Module):
    """The resnets at one resolution, which take inputs of these widths."""

    def __init__(self, inputs, width, attentions):
        super().__init__()
        self.resnets = [Resnet(each, width) for each in inputs]
        self.attentions = [Attention(width) for _ in range(attentions)]

    def step(self, number, x, time):
        x = self.resnets[number](x, time)
        return self.attentions[number](x) if number < len(self.attentions) else x


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.time_proj, self.time_embedding = Timesteps(), TimeEmbedding()
        self.conv_in, self.down_blocks, self.up_blocks = Conv(3, WIDTHS[0]), [], []
        skips = [WIDTHS[0]]
        for at, width in enumerate(WIDTHS):
            level = Level([skips[-1], width], width, 2 if at == ATTENTION_LEVEL else 0)
            level.downsamplers = [Downsample(width)] if at < len(WIDTHS) - 1 else []
            skips += [width] * (2 + len(level.downsamplers))
            self.down_blocks.append(level)
        self.mid_block, last = Level([WIDTHS[-1]] * 2, WIDTHS[-1], 1), WIDTHS[-1]
        for at, width in reversed(list(enumerate(WIDTHS))):
            inputs = [each + skips.pop() for each in (last, width, width)]
            level, last = Level(inputs, width, 3 if at == ATTENTION_LEVEL else 0), width
            level.upsamplers = [Upsample(width)] if at else []
            self.up_blocks.append(level)
        self.conv_norm_out, self.conv_out = group_norm(WIDTHS[0]), Conv(WIDTHS[0], 3)

    def __call__(self, image, timesteps):
        """The noise that `image` has at `timesteps`."""
        time = self.time_embedding(self.time_proj(timesteps).astype(image.dtype))
        skips = [x := self.conv_in(image)]
        for level in self.down_blocks:
            for number in range(2):
                skips.append(x := level.step(number, x, time))
            for downsample in level.downsamplers:
                skips.append(x := downsample(x))
        for number in range(2):
            x = self.mid_block.step(number, x, time)
        for level in self.up_blocks:
            for number in range(3):
                x = level.step(number, mx.concatenate([x, skips.pop()], axis=-1), time)
            for upsample in level.upsamplers:
                x = upsample(x)
        return self.conv_out(nn.silu(self.conv_norm_out(x)))


def build(timestep=500):
    stored, weights = mx.load(hf_hub_download(NAME, "diffusion_pytorch_model.safetensors")), []
    for name, array in stored.items():
        *path, kind = (RENAMED.get(part, part) for part in name.split("."))
        if stored[name.removesuffix(kind) + "weight"].ndim == 4:
            path.append("linear")
        if array.ndim == 4:
            # Stored by columns, the weight is multiplied twice as fast on a CPU.
            array = mx.contiguous(array.transpose(2, 3, 1, 0).flatten(0, 2)).T
        weights.append((".".join([*path, kind]), array))
    model = UNet().load_weights(weights)
    image = np.random.default_rng(0).standard_normal((1, 32, 32, 3), np.float32)
    return model.eval(), (mx.array(image), mx.array([timestep]))


def sample(model, image, timesteps, steps=10):
    """DDIM from the noise `image`. It yields the latents of each step, and the last is a picture."""
    kept = np.cumprod(1 - np.linspace(1e-4, 0.02, 1000)).tolist()
    times = np.linspace(950, 0, steps, endpoint=False).astype(int).tolist()
    for now, later in zip(times, [*(kept[each] for each in times[1:]), 1.0], strict=True):
        noise = model(image, mx.full(timesteps.shape, now))
        clean = mx.clip((image - math.sqrt(1 - kept[now]) * noise) / math.sqrt(kept[now]), -1, 1)
        image = math.sqrt(later) * clean + math.sqrt(1 - later) * noise
        yield image
