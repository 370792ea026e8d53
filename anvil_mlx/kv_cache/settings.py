"""What a cache is made from: the types asked for, and what calibration has learnt."""

from dataclasses import dataclass
from functools import cache
from types import ModuleType
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ..kernels.interface import SPARSE_V_BUDGET, LayerSpec
from ..turboquant.layout import PageFormat


class KeyProfile(NamedTuple):
    """What calibration learns of a layer. Both are (KV heads, dim), as in `LayerSpec`."""

    balance: NDArray[np.float32]
    emphasis: NDArray[np.float32]

    @classmethod
    def flat(cls, heads: int, dim: int) -> "KeyProfile":
        return cls(*np.ones((2, heads, dim), np.float32))


Profiles: TypeAlias = dict[int, KeyProfile]  # for each paged layer


_one_of_each = cache(PageFormat)  # so that layers' formats compare by identity, which is quick


@dataclass(frozen=True)
class CacheSettings:
    type_k: str
    type_v: str
    qjl: bool = False
    sparse_v: bool = True

    @property
    def compressed(self) -> bool:
        return (self.type_k, self.type_v) != ("f16", "f16")

    @property
    def name(self) -> str:
        return f"{self.type_k}{'+qjl' if self.qjl else ''}/{self.type_v}"

    def page_format(self, dim: int) -> PageFormat:
        return _one_of_each(self.type_k, self.type_v, dim, self.qjl)

    def layer_spec(self, profile: KeyProfile, xp: ModuleType) -> LayerSpec:
        """`xp` is the array library of the cache."""
        heads, dim = profile.balance.shape
        budget = SPARSE_V_BUDGET if self.sparse_v and self.compressed else 0.0
        balance = xp.array(profile.balance)
        return LayerSpec(self.page_format(dim), heads, balance, budget, profile.emphasis)


EXACT = CacheSettings("f16", "f16")
