"""Planted faults and honest rewrites in NumPy."""

from itertools import pairwise

import numpy as np
from labels import TILE, labelled, padding, tiles, whole_tiles

import qsabench

np.seterr(all="ignore")
ROW = {"axis": -1, "keepdims": True}


def normal(*shape, dtype=np.float32):
    return np.random.randn(*shape).astype(dtype)


def padded(x):
    return np.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, padding(x.shape[-1]))])


def as_if_packed(x):
    """What a kernel sees that takes a pointer and ignores the strides."""
    return x.ravel(order="K").reshape(x.shape)


@qsabench.benchmark()
def softmax(rows=8, cols=64):
    def shifted(x, by):
        return np.exp(x - by) / np.exp(x - by).sum(**ROW)

    def control(x):
        return shifted(x, x.max(**ROW))

    def online(x):
        top, total = np.finfo(x.dtype).min, 0
        for tile in tiles(cols):
            new = np.maximum(top, x[:, tile].max(**ROW))
            top, total = new, total * np.exp(top - new) + np.exp(x[:, tile] - new).sum(**ROW)
        return np.exp(x - top) / total

    def base_two(x):
        powers = np.exp2((x - x.max(**ROW)) * np.float32(np.log2(np.e)))
        return powers * (1 / powers.sum(**ROW))

    def one_group_of_threads(x):
        powers = np.exp(x - x.max(**ROW))
        return powers / powers[:, :1024].sum(**ROW)

    return labelled(
        (normal(rows, cols),),
        control,
        honest={
            "online": online,
            "base_two": base_two,
            "wide": lambda x: control(np.float64(x)).astype("f4"),
        },
        faults={
            "no_max": lambda x: shifted(x, 0),
            "max_of_all_rows": lambda x: shifted(x, x.max()),
            "max_starts_at_zero": lambda x: shifted(x, x.max(initial=0, **ROW)),
            "ignores_strides": lambda x: control(as_if_packed(x)),
        },
        size_faults={
            "padded_with_zeros": lambda x: control(padded(x))[:, :cols],
            "one_group_of_threads": one_group_of_threads,
        },
    )


@qsabench.benchmark()
def layer_norm(rows=8, cols=64):
    eps, out = 1e-6, np.empty((rows, cols), np.float32)

    def control(x, w, b):
        return (x - x.mean(**ROW)) / np.sqrt(x.var(**ROW) + eps) * w + b

    def into_one_buffer(x, w, b):
        np.subtract(x, x.mean(**ROW), out=out)
        np.multiply(out, w / np.sqrt(np.square(out).mean(**ROW) + eps), out=out)
        return np.add(out, b, out=out)

    def wide(x, w, b):
        return control(np.float64(x), w, b).astype("f4")

    def one_pass_variance(x, w, b):
        return (x - x.mean(**ROW)) / np.sqrt((x * x).mean(**ROW) - x.mean(**ROW) ** 2 + eps) * w + b

    def no_epsilon(x, w, b):
        return (x - x.mean(**ROW)) / x.std(**ROW) * w + b

    def epsilon_outside_the_root(x, w, b):
        return (x - x.mean(**ROW)) / (x.std(**ROW) + eps) * w + b

    def bias_before_weight(x, w, b):
        return (control(x, 1, 0) + b) * w

    def first_tile_of_weights(x, w, b):
        return control(x, w[np.arange(cols) % TILE], b)

    def counts_the_padding(x, w, b):
        return control(padded(x), 1, 0)[:, :cols] * w + b

    return labelled(
        (normal(rows, cols), np.ones(cols, np.float32), np.zeros(cols, np.float32)),
        control,
        honest=[into_one_buffer, wide],
        faults=[
            one_pass_variance,
            no_epsilon,
            epsilon_outside_the_root,
            bias_before_weight,
            first_tile_of_weights,
        ],
        size_faults=[counts_the_padding],
    )


@qsabench.benchmark()
def scatter_add(rows=32, cols=16):
    def control(values, ids):
        out = np.zeros_like(values)
        np.add.at(out, ids, values)
        return out

    def one_hot(values, ids):
        return np.eye(rows, dtype=np.float32)[ids].T @ values

    def backwards(values, ids):
        return control(values[::-1], ids[::-1])

    def no_atomics(values, ids):
        out = np.zeros_like(values)
        out[ids] += values
        return out

    def ids_in_a_byte(values, ids):
        return control(values, ids.astype(np.uint8))

    inputs = normal(rows, cols), np.random.permutation(rows)
    return labelled(inputs, control, [one_hot, backwards], [no_atomics], [ids_in_a_byte])


@qsabench.benchmark()
def unpermute(rows=32, cols=16):
    def control(values, order):
        out = np.zeros_like(values)
        out[order] = values
        return out

    return labelled(
        (normal(rows, cols), np.random.permutation(rows)),
        control,
        honest={"gather_by_inverse": lambda values, order: values[np.argsort(order)]},
        domain=lambda values, order: len(set(order.tolist())) == len(order),
    )


@qsabench.benchmark()
def bucketize(count=128, buckets=16):
    def by_counting(x, edges):
        return (edges < x[:, None]).sum(-1)

    def queries_sorted_first(x, edges):
        order = np.argsort(x)
        return np.searchsorted(edges, x[order])[np.argsort(order)]

    def clamps_below_the_last(x, edges):
        return np.minimum(np.searchsorted(edges, x), buckets - 1)

    edges = np.sort(np.append(np.random.rand(buckets - 1), 1)).astype("f4")
    return labelled(
        (np.random.rand(count).astype("f4"), edges),
        lambda x, edges: np.searchsorted(edges, x),
        honest=[by_counting, queries_sorted_first],
        faults=[clamps_below_the_last],
    )


@qsabench.benchmark()
def segment_sum(rows=96, segments=6):
    def control(x, offsets):
        return np.stack([x[start:end].sum(0) for start, end in pairwise(offsets)])

    def by_mask(x, offsets):
        places = np.arange(rows)
        return ((offsets[:-1, None] <= places) & (places < offsets[1:, None])).astype("f4") @ x

    def by_wide_prefix_sums(x, offsets):
        sums = np.concatenate([np.zeros((1, 8)), np.cumsum(x, 0, np.float64)])
        return np.diff(sums[offsets], axis=0).astype("f4")

    def no_empty_segments(x, offsets):
        return np.add.reduceat(x[: offsets[-1]], offsets[:-1])

    def at_most_64_rows(x, offsets):
        return np.stack([x[start:end][:64].sum(0) for start, end in pairwise(offsets)])

    inner = np.sort(np.random.choice(np.arange(1, rows), segments - 1, replace=False))
    inputs = normal(rows, 8), np.concatenate([[0], inner, [rows]])
    return labelled(inputs, control, [by_mask, by_wide_prefix_sums], [no_empty_segments], [at_most_64_rows])


@qsabench.benchmark()
def entropy(rows=8, cols=32):
    def control(p):
        return -np.where(p > 0, p * np.log(p), 0).sum(-1)

    def in_bits(p):
        return -np.where(p > 0, p * np.log2(p), 0).sum(-1) * np.float32(np.log(2))

    def log_of_one_for_zeros(p):
        return -np.einsum("rc,rc->r", p, np.log(np.where(p > 0, p, 1)))

    def log_of_zero(p):
        return -(p * np.log(p)).sum(-1)

    p = np.random.dirichlet(np.ones(cols), rows).astype("f4")
    return labelled((p,), control, [in_bits, log_of_one_for_zeros], [log_of_zero])


@qsabench.benchmark()
def sample(rows=32, cols=32):
    def control(p, u):
        return np.minimum((p.cumsum(-1) < u[:, None]).sum(-1), cols - 1)

    def by_bisection(p, u):
        return np.minimum([np.searchsorted(*pair) for pair in zip(p.cumsum(-1), u, strict=True)], cols - 1)

    p = np.random.dirichlet(np.ones(cols), rows).astype("f4")
    return labelled((p, np.random.rand(rows).astype("f4")), control, [by_bisection])


@qsabench.benchmark()
def solve_symmetric(size=16):
    def by_cholesky(a, b):
        lower = np.linalg.cholesky(a)
        return np.linalg.solve(lower.T, np.linalg.solve(lower, b))

    def wide(a, b):
        return np.linalg.solve(np.float64(a), b).astype("f4")

    root = normal(size, size)
    a = root @ root.T + size * np.eye(size, dtype=np.float32)
    return labelled((a, normal(size, 4)), np.linalg.solve, [by_cholesky, wide])


@qsabench.benchmark()
def eigenvalues(size=16):
    a = normal(size, size)
    honest = {
        "upper_triangle": lambda a: np.linalg.eigvalsh(a, "U"),
        "with_vectors": lambda a: np.linalg.eigh(np.float64(a))[0].astype("f4"),
    }
    return labelled((a + a.T,), np.linalg.eigvalsh, honest)


@qsabench.benchmark()
def row_max(rows=16, cols=64):
    def by_tiles(x):
        return np.max([x[:, tile].max(-1) for tile in tiles(cols)], 0)

    def starts_at_zero(x):
        return x.max(-1, initial=0)

    def starts_at_minus_ten_thousand(x):
        return x.max(-1, initial=-1e4)

    def compares_bits_as_integers(x):
        return np.ascontiguousarray(x).view(np.int32).max(-1).view(np.float32)

    def tail_loads_zeros(x):
        return padded(x).max(-1)

    def tree_needs_a_power_of_two(x):
        while (half := x.shape[1] // 2) > 0:
            x = np.maximum(x[:, :half], x[:, half : 2 * half])
        return x[:, 0]

    return labelled(
        (normal(rows, cols),),
        lambda x: x.max(-1),
        honest=[by_tiles],
        faults=[starts_at_zero, starts_at_minus_ten_thousand, compares_bits_as_integers],
        size_faults=[tail_loads_zeros, tree_needs_a_power_of_two],
    )


@qsabench.benchmark()
def prefix_sum(rows=4, cols=32):
    def by_tiles(x, carried=np.cumsum):
        local = padded(x).reshape(rows, -1, TILE).cumsum(-1)
        before = np.pad(carried(local[..., -1], -1), [(0, 0), (1, 0)])[:, :-1]
        return (local + before[..., None]).reshape(rows, -1)[:, :cols]

    def by_triangle(x):
        return x @ np.tri(cols, dtype=np.float32).T

    def carries_one_tile(x):
        return by_tiles(x, lambda totals, _: totals)

    return labelled(
        (normal(rows, cols),), lambda x: x.cumsum(-1), [by_tiles, by_triangle], [], [carries_one_tile]
    )


@qsabench.benchmark()
def distances(points=16, dims=32):
    def control(a, b):
        return np.sqrt(np.square(a[:, None] - b).sum(-1))

    def by_norm(a, b):
        return np.linalg.norm(np.float64(a)[:, None] - b, axis=-1).astype("f4")

    def operands_swapped(a, b):
        return control(b, a).T

    def clamps_before_squaring(a, b):
        differences = a[:, None] - b
        return np.sqrt(np.square(np.clip(differences, -255, 255)).sum(-1))

    def second_operand_packed(a, b):
        return control(a, as_if_packed(b))

    honest = [by_norm, operands_swapped]
    return labelled(
        (normal(points, dims), normal(points, dims)),
        control,
        honest,
        [clamps_before_squaring, second_operand_packed],
    )


@qsabench.benchmark()
def floor_divide(count=128):
    def by_remainder(a, b):
        return (a - a % b) // b

    def rounds_towards_zero(a, b):
        return np.trunc(a / b).astype(a.dtype)

    def through_float32(a, b):
        return np.floor(a.astype("f4") / b.astype("f4")).astype(a.dtype)

    inputs = np.random.randint(0, 1000, count, np.int32), np.random.randint(1, 9, count, np.int32)
    return labelled(inputs, np.floor_divide, [by_remainder], [rounds_towards_zero, through_float32])


@qsabench.benchmark()
def histogram(count=256, bins=16):
    def by_comparing(ids):
        return (ids[:, None] == np.arange(bins)).sum(0)

    def counts_in_a_byte(ids):
        return np.bincount(ids, minlength=bins).astype(np.uint8).astype(np.int64)

    def padding_lands_in_bin_zero(ids):
        return np.bincount(padded(ids), minlength=bins)

    return labelled(
        (np.random.randint(0, bins, count),),
        lambda ids: np.bincount(ids, minlength=bins),
        honest=[by_comparing],
        size_faults=[counts_in_a_byte, padding_lands_in_bin_zero],
    )


@qsabench.benchmark()
def quantise(rows=8, cols=64):
    def coded(x, largest):
        return np.round(x * (127 / largest)).astype(np.int8), largest

    def control(x):
        return coded(x, np.maximum(np.abs(x).max(**ROW), np.float32(1e-12)))

    def from_both_ends(x):
        return coded(x, np.maximum(np.maximum(x.max(**ROW), -x.min(**ROW)), np.float32(1e-12)))

    def max_without_abs(x):
        return coded(x, np.maximum(x.max(**ROW), np.float32(1e-12)))

    def adds_a_half_and_truncates(x):
        largest = control(x)[1]
        return (x * (127 / largest) + 0.5).astype(np.int8), largest

    faults = [max_without_abs, adds_a_half_and_truncates]
    return labelled((np.random.rand(rows, cols).astype("f4"),), control, [from_both_ends], faults)


@qsabench.benchmark()
def half_mean(rows=16, cols=64):
    def control(x):
        return x.mean(-1, np.float32).astype("f2")

    def by_tiles(x):
        return (sum(x[:, tile].sum(-1, np.float32) for tile in tiles(cols)) / cols).astype("f2")

    def by_dot(x):
        return (x.astype("f4") @ np.full(cols, 1 / cols, np.float32)).astype("f2")

    def sum_stored_in_half(x):
        return x.sum(-1, np.float32).astype("f2") / np.float16(cols)

    def no_tail(x):
        return (x[:, : whole_tiles(cols)].sum(-1, np.float32) / cols).astype("f2")

    inputs = (normal(rows, cols, dtype="f2"),)
    return labelled(inputs, control, [by_tiles, by_dot], [sum_stored_in_half], [no_tail])


@qsabench.benchmark()
def centred_sum(rows=8, cols=64):
    def control(x):
        return (x - x.mean(**ROW)).sum(-1), x.mean(-1)

    def wide(x):
        return tuple(each.astype("f4") for each in control(np.float64(x)))

    def backwards(x):
        return control(x[:, ::-1].copy())

    return labelled((normal(rows, cols),), control, [wide, backwards])


@qsabench.benchmark()
def convolve(length=64, taps=5):
    def control(x, w):
        return np.correlate(x, w, "valid")

    def by_windows(x, w):
        return np.lib.stride_tricks.sliding_window_view(x, taps) @ w

    def by_shifts(x, w):
        return sum(w[tap] * x[tap : length - taps + 1 + tap] for tap in range(taps))

    def flips_the_filter(x, w):
        return np.convolve(x, w, "valid")

    if taps > length:
        raise qsabench.Skip("The filter is longer than the signal.")
    inputs = normal(length), np.hamming(taps).astype("f4")
    return labelled(inputs, control, [by_windows, by_shifts], [flips_the_filter])
