"""The order of the calls in a block."""

import random
from typing import TypeVar

T = TypeVar("T")


def block_order(pair: tuple[T, T], coin: random.Random | None) -> tuple[T, T, T, T]:
    """ABBA, which cancels steady drift, or by `coin` its mirror BAAB, which also cancels any rhythm."""
    a, b = pair
    if coin and coin.random() < 0.5:
        a, b = b, a
    return a, b, b, a
