"""A patch that quantises a model's linear layers, for a choice of bits:

qsabench model MODEL --patch examples/quantise.py --sweep bits=4,8 --lossy
"""

import mlx.nn as nn


def patch(model, bits=8, group=64):
    def fits(_, layer):
        return isinstance(layer, nn.Linear) and layer.weight.shape[1] % group == 0

    nn.quantize(model, group, bits, class_predicate=fits)
