"""A small diffusion transformer of seeded random weights, with a sampler for its video and audio latents.

    qsabench model examples/dit.py:build --loop examples/dit.py:sample --patch int8 --lossy

It is tiny on a CPU. Its results are noise, so it shows how errors grow along a loop and not how they look.
"""

import mlx.core as mx
import mlx.nn as nn

CHANNELS, HEAD = 64, 128


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.modulation = mx.random.normal((4, width)) * 0.1
        self.qkv, self.out = nn.Linear(width, 3 * width, bias=False), nn.Linear(width, width, bias=False)
        self.fc1, self.fc2 = nn.Linear(width, 8 * width, bias=False), nn.Linear(4 * width, width, bias=False)

    def __call__(self, x, time):
        scale, shift, mlp_scale, mlp_shift = self.modulation + time
        h = mx.fast.rms_norm(x, None, 1e-5) * (1 + scale) + shift
        q, k, v = self.qkv(h).reshape(1, len(x), 3, -1, HEAD).transpose(2, 0, 3, 1, 4)
        attended = mx.fast.scaled_dot_product_attention(q, k, v, scale=HEAD**-0.5)
        x = x + self.out(attended[0].transpose(1, 0, 2).reshape(x.shape))
        h = mx.fast.rms_norm(x, None, 1e-5) * (1 + mlp_scale) + mlp_shift
        gate, value = mx.split(self.fc1(h), 2, axis=-1)
        return x + self.fc2(nn.silu(gate) * value)


class Transformer(nn.Module):
    def __init__(self, width, depth):
        super().__init__()
        self.embed, self.time = nn.Linear(CHANNELS, width), mx.random.normal((width,)) * 0.1
        self.blocks, self.head = [Block(width) for _ in range(depth)], nn.Linear(width, CHANNELS)

    def __call__(self, video, audio, time):
        """The velocities of both kinds of latents, which share one sequence."""
        x = self.embed(mx.concatenate([video, audio]))
        for block in self.blocks:
            x = block(x, self.time * time)
        return mx.split(self.head(mx.fast.rms_norm(x, None, 1e-5)), [len(video)])


def build(width=None, depth=None, tokens=None):
    usual = (2048, 2, 4096) if mx.default_device() == mx.gpu else (128, 2, 32)
    width, depth, tokens = width or usual[0], depth or usual[1], tokens or usual[2]
    model = Transformer(width, depth)
    model.set_dtype(mx.bfloat16)
    video, audio = (
        mx.random.normal((rows, CHANNELS), mx.bfloat16) for rows in (7 * tokens // 8, tokens // 8)
    )
    return model, (video, audio, mx.array(1, mx.bfloat16))


def sample(model, video, audio, time, steps=8):
    """Euler's method from `time` down to 0. The latents are kept in float32, as most samplers keep them."""
    dtype, latents = video.dtype, {"video": video.astype(mx.float32), "audio": audio.astype(mx.float32)}
    for step in range(steps):
        velocities = model(*(each.astype(dtype) for each in latents.values()), time * (1 - step / steps))
        latents = {name: x - v / steps for (name, x), v in zip(latents.items(), velocities, strict=True)}
        yield latents
