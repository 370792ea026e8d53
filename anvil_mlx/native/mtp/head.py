"""What the multi-token-prediction heads share."""

from abc import ABC, abstractmethod
from typing import Any, TypeAlias

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.cache import ArraysCache

from ...errors import AnvilError
from ...kv_cache.mlx_layer import MlxLayer
from ...kv_cache.mlx_lm_layers import as_layer
from ...kv_cache.sequence import SequenceCache
from ..mlx_lm_adapter import checkpoint
from ..mlx_lm_adapter.structure import FullAttention
from ..sequence import Sequence
from ..speculation.speculator import Prospect

Cache: TypeAlias = SequenceCache[MlxLayer]


class MtpCache(SequenceCache[MlxLayer]):
    """A head's own attention layers, then the target's hidden state for the last token cached."""

    @classmethod
    def of(cls, cache: Cache) -> "MtpCache":
        assert isinstance(cache.mtp, MtpCache)
        return cache.mtp

    @property
    def attention(self) -> list[Any]:
        return self.for_model[:-1]

    @property
    def hidden(self) -> mx.array | None:
        return self.layers[-1].for_model[0]

    @hidden.setter
    def hidden(self, state: mx.array) -> None:
        self.layers[-1].for_model[0] = state


class MtpHead(ABC):
    """A drafter that starts from the target's own hidden state."""

    module: nn.Module
    attention: list[FullAttention]  # its ways of reading paged caches
    own_layers = 0  # of those, how many read a cache of its own

    def __init__(self, target: nn.Module) -> None:
        self.target = getattr(target, "language_model", target)

    def new_cache(self, attention: list[MlxLayer]) -> MtpCache:
        return MtpCache([*attention, as_layer(ArraysCache(1))])

    def follow(self, cache: Cache, tokens: mx.array, hidden: mx.array) -> None:
        """Take in tokens (1, n) that the target has cached for good, with its states for them."""
        MtpCache.of(cache).hidden = mx.contiguous(hidden[:, -1:])

    def prospect(self, sequence: Sequence) -> Prospect | None:
        started = MtpCache.of(sequence.prefix.cache).hidden is not None
        return Prospect("head", 0.75) if started else None

    def propose(self, sequence: Sequence, depth: int) -> list[int]:
        cache = sequence.prefix.cache
        token, hidden, guesses = mx.array([sequence.tokens[-1:]]), MtpCache.of(cache).hidden, []
        assert hidden is not None
        for _ in range(depth):
            logits, hidden = self.step(cache, token, hidden)
            guesses.append(token := logits.argmax(axis=-1))
        for layer in MtpCache.of(cache).attention:
            layer.trim(depth)  # they were made from its own states; `follow` brings the real ones
        return mx.concatenate(guesses).flatten().tolist()

    def release(self, sequence: Sequence) -> None:  # noqa: B027
        """Its state goes with the cache."""

    @abstractmethod
    def step(self, cache: Cache, tokens: mx.array, hidden: mx.array) -> tuple[mx.array, mx.array]:
        """(logits for the token after each of `tokens`, the states to go on from).

        `hidden` holds the states of the positions just before `tokens`.
        """


def fill(module: nn.Module, weights: dict[str, mx.array], config: dict[str, Any]) -> None:
    """Load a head's weights, lazily."""
    try:
        checkpoint.fill(module, weights, config)
    except (KeyError, ValueError) as error:
        cause = " ".join(str(error).split())[:200]
        raise AnvilError(
            f"The MTP head does not fit this model: {cause} Use --draft lookup."
        ) from None
