"""Planted faults and honest rewrites of more operators, in NumPy."""

from functools import partial

import numpy as np
from labels import TILE, labelled, tiles, whole_tiles
from numpy.lib.stride_tricks import as_strided, sliding_window_view

import qsabench


def normal(*shape, dtype=np.float32):
    return np.random.standard_normal(shape).astype(dtype)


def uniform(*shape):
    return np.random.rand(*shape).astype(np.float32)


@qsabench.benchmark()
def top_p_filter(rows=4, vocabulary=48):
    def probabilities(logits):
        weights = np.exp(logits.astype(np.float64) - logits.max(-1, keepdims=True))
        return weights / weights.sum(-1, keepdims=True)

    def control(logits, p, most=None):
        order = np.argsort(-logits, axis=-1, kind="stable")
        ranked = np.take_along_axis(probabilities(logits), order, -1)
        before = ranked.cumsum(-1) - ranked
        kept = np.empty(logits.shape, bool)
        np.put_along_axis(kept, order, (before < p[:, None]) & (np.arange(vocabulary) < (most or np.inf)), -1)
        return np.where(kept, logits, -np.inf)

    def by_search(logits, p):
        out = np.full_like(logits, -np.inf)
        for row, shares in enumerate(probabilities(logits)):
            order = np.argsort(-logits[row], kind="stable")
            count = np.searchsorted(np.append(0, shares[order].cumsum()[:-1]), p[row])
            out[row, order[:count]] = logits[row, order[:count]]
        return out

    def without_sorting(logits, p):
        mine, theirs = logits[:, :, None], logits[:, None]
        ahead = (theirs > mine) | ((theirs == mine) & np.tri(vocabulary, k=-1, dtype=bool))
        return np.where((ahead * probabilities(logits)[:, None]).sum(-1) < p[:, None], logits, -np.inf)

    def by_threshold(logits, p):
        kept = np.where(np.isfinite(control(logits, p)), logits, np.inf)
        return np.where(logits >= kept.min(-1, keepdims=True), logits, -np.inf)

    return labelled(
        (3 * normal(rows, vocabulary), np.full(rows, 0.9, np.float32)),
        control,
        honest=[by_search, without_sorting],
        faults={
            "keeps_all_ties": by_threshold,
            "p_of_first_request": lambda logits, p: control(logits, p[:1]),
            "only_the_top_32": partial(control, most=32),
        },
    )


@qsabench.benchmark()
def long_convolution(channels=3, length=32):
    def control(x, kernel):
        return np.stack([np.convolve(row, taps)[:length] for row, taps in zip(x, kernel, strict=True)])

    def by_fft(x, kernel, size=2 * length):
        product = np.fft.rfft(x, size) * np.fft.rfft(kernel, size)
        return np.fft.irfft(product, size)[:, :length].astype(x.dtype)

    def by_toeplitz(x, kernel):
        lag = np.arange(length)[:, None] - np.arange(length)
        return np.einsum("cts,cs->ct", np.tril(kernel[:, lag]), x)

    def with_spectrum(x, kernel):
        spectrum = np.fft.rfft(kernel, 2 * length)
        return lambda x, _: np.fft.irfft(np.fft.rfft(x, 2 * length) * spectrum)[:, :length]

    def tail_of_kernel_cut(x, kernel):
        return by_fft(x, kernel[:, : max(1, length * 3 // 4)])

    decay = np.exp(-0.7 * np.arange(length, dtype=np.float32))
    return labelled(
        (normal(channels, length), normal(channels, length) * decay),
        control,
        honest={
            "fft": by_fft,
            "power_of_two": partial(by_fft, size=1 << (2 * length - 1).bit_length()),
            "toeplitz": by_toeplitz,
            "held_spectrum": qsabench.Deferred(with_spectrum),
        },
        faults=[tail_of_kernel_cut],
        size_faults={"size_rounded_down": partial(by_fft, size=1 << length.bit_length())},
    )


@qsabench.benchmark()
def general_solve(size=8, sides=3):
    def eliminate(a, b, pivot=lambda column: np.abs(column).argmax()):
        both = np.hstack([a, b]).astype(np.float64)
        for i in range(size):
            best = i + pivot(both[i:, i])
            both[[i, best]] = both[[best, i]]
            both[i] /= both[i, i]
            others = np.arange(size) != i
            both[others] -= np.outer(both[others, i], both[i])
        return both[:, size:].astype(a.dtype)

    def by_qr(a, b):
        q, r = np.linalg.qr(a.astype(np.float64))
        return np.linalg.solve(r, q.T @ b).astype(a.dtype)

    def by_inverse(a, b):
        return (np.linalg.inv(a.astype(np.float64)) @ b).astype(a.dtype)

    def fixed_jacobi_steps(a, b):
        x = np.zeros_like(b)
        for _ in range(40):
            x = x + (b - a @ x) / a.diagonal()[:, None]
        return x

    def jitter_on_diagonal(a, b):
        return np.linalg.solve(a + 1e-5 * np.eye(size, dtype=a.dtype), b)

    return labelled(
        (normal(size, size) + size * np.eye(size, dtype=np.float32), normal(size, sides)),
        np.linalg.solve,
        honest=[eliminate, by_qr, by_inverse],
        faults=[fixed_jacobi_steps, jitter_on_diagonal],
    )


@qsabench.benchmark()
def table_lookup(points=32, knots=9):
    def control(x, table):
        return np.interp(x, np.linspace(0, 1, knots), table).astype(x.dtype)

    def cells(x, clamp=True):
        place = (np.clip(x, 0, 1) if clamp else x).astype(np.float64) * (knots - 1)
        left = np.clip(np.floor(place), 0, max(0, knots - 2)).astype(int)
        return left, np.minimum(left + 1, knots - 1), (place - left).astype(x.dtype)

    def lerp(x, table, clamp=True):
        left, right, share = cells(x, clamp)
        return table[left] + share * (table[right] - table[left])

    def two_weights(x, table):
        left, right, share = cells(x)
        return (1 - share) * table[left] + share * table[right]

    def hat_functions(x, table):
        place = np.clip(x, 0, 1).astype(np.float64)[:, None] * (knots - 1)
        return (np.maximum(0, 1 - np.abs(place - np.arange(knots))) @ table).astype(x.dtype)

    return labelled(
        (uniform(points), normal(knots)),
        control,
        honest=[lerp, two_weights, hat_functions],
        faults={"extrapolates": partial(lerp, clamp=False), "wraps_around": lambda x, t: lerp(x % 1, t)},
    )


@qsabench.benchmark()
def average_pool(channels=3, height=8, width=8):
    down, across = -(-height // 2), -(-width // 2)

    def padded(x, mode="edge"):
        return np.pad(x, [(0, 0), (0, height % 2), (0, width % 2)], mode)

    def control(x, mode="edge", accumulator=np.float32):
        windows = padded(x, mode).reshape(channels, down, 2, across, 2)
        return (windows.sum((2, 4), dtype=accumulator) / 4).astype(x.dtype)

    def four_slices(x):
        full = padded(x).astype(np.float32)
        return (sum(full[:, i::2, j::2] for i in range(2) for j in range(2)) * 0.25).astype(x.dtype)

    def separable(x):
        full = padded(x).astype(np.float32)
        rows = (full[:, ::2] + full[:, 1::2]) / 2
        return ((rows[..., ::2] + rows[..., 1::2]) / 2).astype(x.dtype)

    def by_windows(x):
        return sliding_window_view(padded(x), (2, 2), (1, 2))[:, ::2, ::2].mean((-1, -2))

    def memory_order_assumed(x):
        return control(x.ravel("K").reshape(x.shape))

    return labelled(
        (normal(channels, height, width, dtype=np.float16),),
        control,
        honest=[four_slices, separable, by_windows],
        faults=[memory_order_assumed],
        size_faults={"padding_counted": partial(control, mode="constant")},
    )


@qsabench.benchmark()
def advantages(steps=16, actors=4):
    gamma, smoothing = 0.99, 0.95

    def terms(rewards, values, done):
        alive = (~done).astype(np.float32)
        return rewards + gamma * values[1:] * alive - values[:-1], gamma * smoothing * alive

    def accumulate(errors, carry):
        out, running = np.empty_like(errors), 0
        for t in reversed(range(len(errors))):
            out[t] = running = errors[t] + carry[t] * running
        return out

    def control(rewards, values, done):
        return accumulate(*terms(rewards, values, done))

    def doubling(rewards, values, done):
        (errors, carry), hop = terms(rewards, values, done), 1
        while hop < steps:
            errors[:-hop] += carry[:-hop] * errors[hop:]
            carry[:-hop] *= carry[hop:].copy()
            hop *= 2
        return errors

    def by_matrix(rewards, values, done):
        lag, episode = np.arange(steps) - np.arange(steps)[:, None], done.cumsum(0) - done
        weights = np.triu((gamma * smoothing) ** np.abs(lag))[..., None] * (episode[:, None] == episode)
        return np.einsum("tsa,sa->ta", weights, terms(rewards, values, done)[0]).astype(np.float32)

    def in_double(rewards, values, done):
        return control(rewards.astype(float), values.astype(float), done).astype(np.float32)

    def carries_across_episodes(rewards, values, done):
        errors, carry = terms(rewards, values, done)
        return accumulate(errors, np.full_like(carry, gamma * smoothing))

    def rewards_clipped(rewards, values, done):
        return control(np.clip(rewards, -1, 1), values, done)

    def no_carry_between_tiles(rewards, values, done):
        errors, carry = terms(rewards, values, done)
        return np.concatenate([accumulate(errors[tile], carry[tile]) for tile in tiles(steps)])

    return labelled(
        (uniform(steps, actors), normal(steps + 1, actors), np.zeros((steps, actors), bool)),
        control,
        honest=[doubling, by_matrix, in_double],
        faults=[carries_across_episodes, rewards_clipped],
        size_faults=[no_carry_between_tiles],
    )


@qsabench.benchmark()
def box_overlap(boxes=8, anchors=6):
    def spans(a, b):
        a, b = a[:, None].astype(float), b.astype(float)
        high = np.minimum(a[..., :2] + np.abs(a[..., 2:]), b[:, :2] + np.abs(b[:, 2:]))
        return high - np.maximum(a[..., :2], b[:, :2])

    def ratio(shared, a, b, floor=1e-30):
        areas = [np.abs(each[:, 2:].astype(float)).prod(-1) for each in (a, b)]
        return (shared / np.maximum(areas[0][:, None] + areas[1] - shared, floor)).astype(a.dtype)

    def control(a, b, floor=1e-30):
        return ratio(np.maximum(spans(a, b), 0).prod(-1), a, b, floor)

    def by_mask(a, b):
        sides = spans(a, b)
        return ratio(np.where((sides > 0).all(-1), sides.prod(-1), 0), a, b)

    def tiled(a, b):
        return np.concatenate([control(a[tile], b) for tile in tiles(boxes)])

    def transposed(a, b):
        return control(b, a).T

    def clamps_the_product(a, b):
        return ratio(np.maximum(spans(a, b).prod(-1), 0), a, b)

    def drawn(count):
        """Each box is its corner, then its width and height."""
        return np.hstack([10 * uniform(count, 2), 20 + 20 * uniform(count, 2)])

    return labelled(
        (drawn(boxes), drawn(anchors)),
        control,
        honest=[by_mask, tiled, transposed],
        faults={"clamps_the_product": clamps_the_product, "union_of_a_pixel": partial(control, floor=1.0)},
    )


@qsabench.benchmark()
def sparse_matvec(rows=16, cols=40, per_row=4):
    row_ids = np.arange(rows)[:, None]

    def control(values, columns, x):
        return (values * x[columns]).sum(-1)

    def by_slots(values, columns, x):
        return sum(values[:, slot] * x[columns[:, slot]] for slot in range(per_row))

    def by_bincount(values, columns, x):
        return np.bincount(row_ids.repeat(per_row), (values * x[columns]).ravel()).astype(x.dtype)

    def densified(values, columns, x):
        dense = np.zeros((rows, cols), x.dtype)
        np.add.at(dense, (row_ids, columns), values)
        return dense @ x

    def duplicates_overwrite(values, columns, x):
        dense = np.zeros((rows, cols), x.dtype)
        dense[row_ids, columns] = values
        return dense @ x

    def stride_of_x_ignored(values, columns, x):
        # A reversed or broadcast view is copied, so that the read stays inside its buffer.
        packed = as_strided(x, strides=(x.itemsize,)) if x.strides[0] > 0 else x.copy()
        return control(values, columns, packed)

    def columns_in_a_byte(values, columns, x):
        return control(values, columns.astype(np.uint8), x)

    def last_rows_skipped(values, columns, x):
        return control(values, columns, x) * (np.arange(rows) < whole_tiles(rows))

    columns = uniform(rows, max(cols, per_row)).argsort(-1)[:, :per_row] % cols
    return labelled(
        (normal(rows, per_row), columns, normal(cols)),
        control,
        honest=[by_slots, by_bincount, densified],
        faults=[duplicates_overwrite, stride_of_x_ignored],
        size_faults=[columns_in_a_byte, last_rows_skipped],
    )


@qsabench.benchmark()
def running_log_sum(rows=4, cols=32):
    def control(x):
        return np.logaddexp.accumulate(x, axis=-1)

    def doubling(x):
        x, hop = x.copy(), 1
        while hop < cols:
            x[:, hop:] = np.logaddexp(x[:, hop:], x[:, :-hop])
            hop *= 2
        return x

    def online(x):
        out, top, total = np.empty_like(x), x[:, 0], 0
        for i in range(cols):
            new_top = np.maximum(top, x[:, i])
            total, top = total * np.exp(top - new_top) + np.exp(x[:, i] - new_top), new_top
            out[:, i] = top + np.log(total)
        return out

    def tiled(x):
        parts = [control(x[:, :TILE])]
        for tile in tiles(cols)[1:]:
            parts.append(np.logaddexp(parts[-1][:, -1:], control(x[:, tile])))
        return np.hstack(parts)

    def one_maximum_for_the_row(x):
        top = x.max(-1, keepdims=True)
        return top + np.log(np.exp(x - top).cumsum(-1))

    def carry_of_previous_tile_only(x):
        parts = [control(x[:, tile]) for tile in tiles(cols)]
        return np.hstack([parts[0], *(np.logaddexp(parts[i][:, -1:], p) for i, p in enumerate(parts[1:]))])

    return labelled(
        (normal(rows, cols),),
        control,
        honest=[doubling, online, tiled],
        faults=[one_maximum_for_the_row],
        size_faults=[carry_of_previous_tile_only],
    )
