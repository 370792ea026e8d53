"""An mlx-lm model, traced and lowered for the CPU kernels. Nothing is read or compiled yet."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import cast

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.cache import KVCache

from ...cpu_compiler.lowering import Lowered, lower
from ...kernels.interface import CPU_CHUNK
from ...kv_cache.cpu_layers import RowSpec
from ...kv_cache.mlx_lm_layers import as_layer
from ..mlx_lm_adapter import rollback
from ..mlx_lm_adapter.matrices import weights_of
from ..mlx_lm_adapter.structure import ModelStructure
from ..mlx_lm_adapter.tracing import Tracer, trace
from ..mtp.head import Cache, MtpHead


class CpuModel:
    def __init__(
        self, model: nn.Module, structure: ModelStructure, mtp: MtpHead | None = None
    ) -> None:
        """Raises `UnsupportedError` if the kernels cannot run it."""
        self.structure, self.mtp = structure, mtp
        if mtp:
            rollback.tap_hidden_states(mtp.target.model.norm)

        def one_token(tracer: Tracer) -> list[mx.array]:
            caches = tracer.caches([layer.for_model for layer in structure.layers])
            with rollback.recording(recurrence=False) as tape:
                return [model(tracer.token, cache=caches), *tape.hidden[: bool(mtp)]]

        graph, self.weights, self.layers = trace([model], weights_of(model), one_token)
        self.lowered = lower(graph)
        # For each state that is paged, its layer.
        self.paged = {self.layers[i][0]: i for i in structure.paged if self.layers[i]}
        self.chunk = CPU_CHUNK
        self.head = self._lower_head(model, mtp) if mtp else None

    @property
    def parts(self) -> Sequence[Lowered]:
        return [self.lowered, self.head] if self.head else [self.lowered]

    def _lower_head(self, model: nn.Module, mtp: MtpHead) -> Lowered:
        """Its output is the logits and then its hidden state, in one row.

        A head has a cache of its own, or else reads the target's, whose numbers it then uses.
        """

        def one_guess(tracer: Tracer, hidden: mx.array) -> list[mx.array]:
            def read_only(numbers: list[int]) -> object:
                spec = cast(RowSpec, self.lowered.states[numbers[0]])
                return SimpleNamespace(
                    offset=tracer.position,
                    as_last_token_saw_it=lambda: tracer.rows(numbers[0], spec, []),
                )

            own = mtp.new_cache(list(map(as_layer, tracer.caches([KVCache()] * mtp.own_layers))))
            cache = SimpleNamespace(layers=list(map(read_only, self.layers)), mtp=own)
            return [mx.concatenate([*mtp.step(cast(Cache, cache), tracer.token, hidden)], axis=-1)]

        mtp.scores_every_token = True
        hidden = mx.zeros(self.lowered.outputs[1].array.shape)
        weights = self.weights | weights_of(mtp.module)
        graph, self.weights, _ = trace([model, mtp.module], weights, one_guess, hidden)
        return lower(graph)
