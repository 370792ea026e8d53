"""Steers a key's rounding error away from the channels that queries feel most.

A key's coordinates are rounded one after another, and each makes up for the errors of those before
it, as far as that matters to queries. Only an encoder knows of this: the codes read as any others.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .arrays import Array, namespace
from .codec import nearest_codes
from .layout import PageLayout
from .rotation import rotation_matrix


class Shaping(NamedTuple):
    """How one layer's keys are prepared and rounded."""

    balances: Array  # float32 (heads, planes, dim): multiply the keys and divide the queries
    metric: Array  # float32 (heads, dim, dim), a lower triangle W: a rotated error e costs |W e|²


def shaping_for(layout: PageLayout, balance: NDArray, emphasis: NDArray) -> Shaping:
    """Both are (heads, dim). `emphasis` is the cost of a squared error in a balanced channel."""
    # What the first plane loses is large where the emphasis is small. QJL's plane evens that out.
    balances = np.stack([balance, balance * np.sqrt(emphasis)][: len(layout.planes)], axis=1)
    # Cholesky's factor of the reversed matrix, reversed back, has its triangle on the side needed.
    backwards = rotation_matrix(layout.dim)[:, ::-1].astype(np.float64)
    factor = np.linalg.cholesky(backwards.T * emphasis[:, None] @ backwards).mT[:, ::-1, ::-1]
    return Shaping(*(np.ascontiguousarray(x, np.float32) for x in (balances, factor)))


def round_in_turn(x: Array, levels: NDArray, metric: Array) -> Array:
    """Codes for rows `x` (..., tokens, dim), by Babai's nearest plane under `metric`."""
    xp, codes = namespace(x), []
    table, unmet = xp.array(levels), x @ metric.swapaxes(-1, -2)
    for index in range(x.shape[-1]):
        column = metric[..., None, index:, index]
        codes.append(nearest_codes(unmet[..., :1] / column[..., :1], levels))
        unmet = (unmet - table[codes[-1]] * column)[..., 1:]
    return xp.concatenate(codes, axis=-1)
