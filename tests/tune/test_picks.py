import random

import pytest

from qsabench.jobs.tune.picks import choose
from qsabench.jobs.tune.time_budget import TimeBudget


def picks(ties, near=None):
    keys = [f"width_8_rows_{rows}" for rows in range(1, len(ties) + 1)]
    chosen = choose(dict(zip(keys, ties, strict=True)), dict(zip(keys, near or ties, strict=True)))
    return [chosen[key] for key in keys]


def test_a_config_that_ties_everywhere_serves_everywhere():
    assert picks([[0, 3], [3, 1], [2, 3]]) == [3, 3, 3]


def test_a_shape_follows_its_neighbours_in_order_of_size():
    ties = [[0]] * 8 + [[1], [0, 1], [1], [0, 1], [1]]
    assert picks(ties) == [0] * 8 + [1] * 5


def test_a_near_config_is_taken_only_to_spare_one():
    assert picks([[0], [5], [0]], near=[[0], [5, 0], [0]]) == [0, 0, 0]
    assert picks([[0], [5], [5], [0]], near=[[0], [5, 0], [5], [0]]) == [0, 5, 5, 0]
    assert picks([[5]], near=[[5, 0]]) == [5]


def test_noise_in_the_ties_gives_the_same_table_twice():
    def tuned(seed):
        coin = random.Random(seed)
        tied = [[2, 7, 4] if shape < 30 else [9, 8] for shape in range(60)]
        return picks([coin.sample(row, len(row)) + coin.sample(range(10, 30), 2) for row in tied])

    assert tuned(1) == tuned(2) == [2] * 30 + [8] * 30


def test_keys_with_text_and_without_axes():
    ties = {"rows_1_dtype=a": [0], "rows_1_dtype=b": [1], "rows_2_dtype=a": [1, 0]}
    assert choose(ties, ties) == {"rows_1_dtype=a": 0, "rows_2_dtype=a": 0, "rows_1_dtype=b": 1}
    assert choose({"default": [2, 1]}, {"default": []}) == {"default": 1}


@pytest.mark.parametrize("first_overhead", [0.1, 8.0])
def test_a_total_budget_reaches_the_last_shape(first_overhead):
    now, shapes = 0.0, 50
    pace = TimeBudget(3.0, 30.0, lambda: now)
    for left in range(shapes, 0, -1):
        assert not pace.is_spent
        pace.begin(left)
        now += pace.racing + (first_overhead if left == shapes else 0.1)
        pace.end(pace.racing)
    assert 25 < now <= 30


def test_without_a_total_each_shape_has_the_budget():
    pace = TimeBudget(3.0, None, lambda: 1e9)
    pace.begin(1000)
    assert (pace.racing, pace.confirming, pace.is_spent) == (3.0, 3.0, False)
