"""Compares a compiled model with mlx-lm's own code, before any weight is read.

Both run with made-up results for every matrix, the same on both sides. What each feeds into the
matrices must then agree: that covers all the glue, the caches and their kernels. Errors cannot
build up from layer to layer, and the cost does not depend on the size of the weights.
"""

from collections import defaultdict
from collections.abc import Mapping

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx_lm.models.cache import make_prompt_cache
from numpy.typing import NDArray

from ...cpu_compiler.executable import Executable, States
from ...cpu_compiler.graph import Weight
from ...cpu_compiler.lowering import Step, first_rows
from ..mlx_lm_adapter.matrices import standing_in

TOLERANCE = 0.05  # mlx-lm may compute in bfloat16, and the kernels cache float16
_PASSES = 3, 1  # a prefill, and a step


def difference(
    model: nn.Module,
    weights: Mapping[Weight, nn.Module],
    executable: Executable,
    states: States,
) -> float:
    """The relative error at the second worst position. `executable` has only the bare matrices."""
    random, tokens = np.random.default_rng(0), list(range(1, 1 + sum(_PASSES)))
    # For each position and weight, each call's operands and then its result.
    calls: dict[tuple[int, Weight], list[list[NDArray]]] = defaultdict(list)

    def make_up(step: Step, _: object) -> None:
        if step.operation in ("Lookup", "Product") and not step.arguments[0].is_bare:
            results, operands = (
                executable.array(*step.writes),
                list(map(executable.array, step.reads)),
            )
            results[:] = random.standard_normal(results.shape, np.float32)
            for weight, start in zip(step.arguments, first_rows(step.arguments), strict=False):
                own = (
                    results
                    if step.operation == "Lookup"
                    else results[..., start : start + weight.rows]
                )
                for index, rows in enumerate(zip(*operands, own, strict=True)):
                    calls[position + index, weight].append([row.copy() for row in rows])

    logits, position = [], 0
    for count in _PASSES:
        inputs = tokens[position : position + count], range(position, position + count)
        logits += list(executable.run([states], [(position, count)], inputs, [count], make_up)[0])
        position += count

    def stand_in(
        _: str, weight: Weight, operands: list[mx.array], shape: tuple[int, ...]
    ) -> mx.array:
        if not calls[position, weight]:  # its result is never used
            return mx.zeros(shape)
        *ours, result = calls[position, weight].pop(0)
        if len(operands) > 1:  # the same experts may come in another order
            ids = np.array(operands[1]).ravel()
            order = np.argsort(ours[1].ravel())[np.argsort(np.argsort(ids))]
            errors[position].append(_error(ours[1].ravel()[order], operands[1]))
            rows = ours[0].reshape(-1, weight.columns)
            ours[0], result = rows[order] if len(rows) > 1 else rows, result[order]
        errors[position].append(_error(ours[0], operands[0]))
        return mx.array(result).reshape(shape)

    errors: list[list[float]] = [[] for _ in tokens]
    cache = make_prompt_cache(model)
    with standing_in([model], weights, stand_in):
        for position, token in enumerate(tokens):
            errors[position].append(
                _error(logits[position], model(mx.array([[token]]), cache=cache))
            )
    return sorted(np.nan_to_num([np.max(each) for each in errors], nan=np.inf))[
        -2
    ]  # a router may tie


def _error(ours: NDArray, theirs: mx.array) -> float:
    expected = np.array(theirs.astype(mx.float32)).ravel()
    return float(np.linalg.norm(ours.ravel() - expected) / (np.linalg.norm(expected) + 1e-20))
