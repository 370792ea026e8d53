"""All that can be known about a load before any weight is read."""

import logging
from functools import cache, partial
from operator import add

import mlx.core as mx
import mlx.nn as nn

from ...cache_types import PRESETS
from ...derived.keys import key
from ...errors import AnvilError, OptionError
from ...kv_cache.sizes import layer_bytes
from ...memory.budget import memory_budget
from ...memory.plan import UNSTATED_CTX, MemoryPlan, Sizes
from ...options import ModelOptions
from ...store.files import ModelFiles
from ..backends.kernel_choice import device_name, intended_kernels
from ..backends.memory_estimate import MemoryEstimate, f16_bytes, weight_bytes
from ..calibration import auto_preset
from ..cluster.sharding import Part, rehearse
from ..mlx_lm_adapter.checkpoint import BAD_CONFIG, bits_to_quantize, gist, lazy_model, loadable
from ..mlx_lm_adapter.structure import ModelStructure, examine
from ..runners.base import EXACT, CacheSettings
from ..speculation import choice

log = logging.getLogger(__name__)

DRAFT_CACHE = CacheSettings(*PRESETS["recommended"])


class LoadPlan:
    def __init__(
        self,
        files: ModelFiles,
        model: nn.Module,
        options: ModelOptions,
        weights: int | None = None,
        may_download: bool = False,
        nodes: int = 1,
    ) -> None:
        """`weights` is their size in bytes, where the model's outline cannot tell."""
        self.bits = bits_to_quantize(model, options.weights)
        self.split = rehearse(files, model, nodes, options.split, self.bits) if nodes > 1 else None
        try:
            self.structure = examine(model)
        except BAD_CONFIG as error:
            raise AnvilError(f"The config of {files.path} does not work: {gist(error)}") from error
        self.kernels, self.obstacle = intended_kernels(model, options, nodes)
        self.budget = memory_budget(options.memory)
        self.weights = weights or self._weight_bytes(model)
        self.model_limit = files.max_ctx or UNSTATED_CTX
        self.drafts = choice.choose(options.draft, files, model, self.structure, may_download)
        if self.split and self.drafts.head:
            if options.draft != "auto":
                raise OptionError("An MTP head cannot draft across machines. Use --draft lookup.")
            self.drafts = choice.Drafts("lookup", lookup=True)
        self.attention = list(self.structure.paged.values())  # all that kernels will be asked for
        self._estimate = cache(
            lambda index, kernels: MemoryEstimate(*self._parts[index], kernels, self.model_limit)
        )
        self._draft_model: LoadPlan | None = None
        if head := self.drafts.head:
            self.weights += weight_bytes(head.module, self.bits)
            self.attention += head.attention
        elif other := self.drafts.draft_model:
            own = draft_options(options, other)
            other = loadable(other, own)
            other.check()
            self._draft_model = LoadPlan(other, lazy_model(other, own), own)

    def plan(self, settings: CacheSettings, kernels: str | None = None) -> MemoryPlan:
        return MemoryPlan(
            partial(self._sizes, settings, kernels or self.kernels), self.budget, self.model_limit
        )

    @property
    def most_snapshots(self) -> int:
        parts = range(len(self._parts))
        return min(self._estimate(index, self.kernels).most_snapshots for index in parts)

    @property
    def too_slow_to_measure(self) -> bool:
        """On MLX's CPU backend, `auto`'s passes would take hours."""
        return self.kernels == "reference" and not mx.metal.is_available()

    def identity(self, model_key: str) -> str:
        """For the files derived from this load. Other kernels or splits round differently."""
        split = self.split and (self.split.method, len(self.split.parts))
        return key(model_key, self.kernels, device_name(self.kernels), split)

    def expected(self, start: CacheSettings, record: auto_preset.Record) -> CacheSettings | None:
        """What `auto` will take, or None if it must measure first."""
        if self.too_slow_to_measure:
            return auto_preset.safe(start)
        return auto_preset.choice(start, record.known)

    @property
    def _parts(self) -> list[Part]:
        return self.split.parts if self.split else [Part(self.structure, self.weights)]

    def _weight_bytes(self, model: nn.Module) -> int:
        if self.kernels != "cpu":
            return weight_bytes(model, self.bits)
        from ..runners.cpu_weights import widening_bytes

        return weight_bytes(model, self.bits) + widening_bytes(model)

    def _sizes(self, settings: CacheSettings, kernels: str, ctx: int) -> Sizes:
        """Of the fullest machine."""
        each = [self._estimate(i, kernels).sizes(settings, ctx) for i in range(len(self._parts))]
        sizes = max(each, key=sum)
        if head := self.drafts.head:
            own = [layer_bytes(settings.page_format(a.dim), a.heads, ctx) for a in head.attention]
            return sizes._replace(kv=sizes.kv + sum(own[: head.own_layers]))
        if small := self._draft_model:
            theirs = small.plan(DRAFT_CACHE if small.structure.paged else EXACT).sizes(ctx)
            return Sizes(*map(add, sizes, theirs._replace(scratch=0)))
        return sizes

    def f16_bytes(self, ctx: int) -> int:
        return max(f16_bytes(part.structure, ctx) for part in self._parts)


def draft_options(options: ModelOptions, draft_model: ModelFiles) -> ModelOptions:
    """A smaller model only guesses, so 8-bit weights and the usual cache will do."""
    stored_as_floats = (draft_model.weights_type or "").endswith(("float16", "float32"))
    return ModelOptions(
        weights=(options.weights or "q8") if stored_as_floats else None,
        draft="off",
        kernels="auto" if options.kernels == "cpu" else options.kernels,
        threads=options.threads,
        memory=options.memory,
        wire=False,
        disk_cache=0,
        trust_remote_code=options.trust_remote_code,
    )


def cache_settings(structure: ModelStructure, options: ModelOptions) -> CacheSettings:
    """What the options ask for. `auto` starts from `recommended`."""
    type_k, type_v = options.explicit_types or PRESETS["recommended"]
    if options.qjl and not type_k.startswith("turbo"):
        raise OptionError(f"--qjl corrects turbo keys, and these are {type_k}. Leave it out.")
    settings = CacheSettings(type_k, type_v, options.qjl, options.sparse_v)
    if structure.paged or not settings.compressed:
        return settings
    if options.explicit_types or options.qjl:
        raise OptionError(
            f"This model's cache cannot be compressed: {structure.why_not_paged}. "
            "Leave out the cache options, or use --preset off."
        )
    log.warning("This model runs with an uncompressed cache: %s.", structure.why_not_paged)
    return EXACT
