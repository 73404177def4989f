"""A patch that rounds each linear layer's weights to a few bits, to show what that does to the pictures.

It unpacks them again, since MLX's CPU is slow on packed weights. On a GPU, use `nn.quantize` to save memory.
"""

import mlx.core as mx
import mlx.nn as nn

GROUP = 64


def patch(model, bits=8):
    for layer in model.modules():
        if isinstance(layer, nn.Linear) and layer.weight.shape[1] % GROUP == 0:
            rounded = mx.dequantize(*mx.quantize(layer.weight, GROUP, bits), GROUP, bits)
            # By columns, as the port stores them.
            layer.weight = mx.contiguous(rounded.T).T
