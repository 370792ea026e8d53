"""`fit`: what a model would need in memory, from its metadata alone."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import NamedTuple

from .. import routing
from ..cache_types import PRESETS
from ..errors import OptionError
from ..memory.plan import MemoryPlan
from ..options import ModelOptions, parse_options
from ..store import catalog
from ..store.folder import ModelFolder
from ..store.gguf_model import GgufModel
from .model import OptionValue

SLOW = "On this machine it will be very slow, often minutes for an answer."


@dataclass(frozen=True)
class Fit:
    """The plan for one cache setting. Sizes are in bytes, at `ctx` tokens."""

    type_k: str
    type_v: str
    ctx: int
    weights_bytes: int
    kv_bytes: int
    kv_bytes_f16: int
    state_bytes: int  # of recurrent layers
    scratch_bytes: int
    total_bytes: int
    budget_bytes: int
    max_ctx: int  # the longest that fits, up to the model's limit
    verdict: str  # "fits" even uncompressed, "turboquant+" only compressed, or "too large"

    @property
    def fits_with_turboquant(self) -> bool:
        return self.verdict != "too large"


@dataclass(frozen=True)
class FitReport(Fit):
    """The plan for the options given, and for each preset."""

    engine: str
    nodes: int
    presets: dict[str, Fit]
    budget_source: str
    layers: dict[str, int]  # how many of each kind keep a cache
    notes: list[str]


class _Setting(NamedTuple):
    types: tuple[str, str]
    plan: MemoryPlan


class _Plans(NamedTuple):
    """What `fit` needs of an engine."""

    chosen: _Setting
    presets: dict[str, _Setting]  # the first is the usual compressed one
    f16_bytes: Callable[[int], int]
    layers: dict[str, int]
    notes: list[str]
    nodes: int = 1


def fit(model: str | Path, nodes: int | None = None, **options: OptionValue) -> FitReport:
    """Plan a load of `model` with these options. No weights are read or downloaded.

    With several `nodes`, or a hostfile, the sizes are those of the fullest machine.
    """
    given = parse_options(options, ModelOptions)
    source = catalog.metadata(str(model), given)
    chosen, files = source.options, source.files
    if nodes not in (None, *range(1, 65)):
        raise OptionError(f"--nodes cannot be {nodes!r}: give a whole number from 1 to 64.")
    several = nodes not in (None, 1)
    native_only = several and chosen.engine == "auto"
    route = routing.choose(files, replace(chosen, engine="native") if native_only else chosen)
    if isinstance(files, GgufModel) and route.engine != "native":
        if several:
            raise OptionError("--nodes is for the native engine. Leave out --engine.")
        plans = _llama_cpp_plans(files, route, chosen)
    else:
        plans = _native_plans(source, chosen, nodes)

    plan, exact = plans.chosen.plan, plans.presets["off"].plan
    ctx, notes = chosen.ctx or plan.default_ctx(), plans.notes
    if not files.max_ctx:
        notes.append(
            f"The config has no max_position_embeddings, so plans stop at {plan.model_limit:,}."
        )
    elif ctx > files.max_ctx:
        notes.append(
            f"The model was made for {files.max_ctx:,} tokens, and reads badly beyond them."
        )

    def one(setting: _Setting, compressed: _Setting) -> Fit:
        (types, own), sizes = setting, setting.plan.sizes(ctx)
        verdict = "fits" if exact.fits(ctx) else "turboquant+"
        return Fit(
            type_k=types[0],
            type_v=types[1],
            ctx=ctx,
            weights_bytes=sizes.weights,
            kv_bytes=sizes.kv,
            kv_bytes_f16=plans.f16_bytes(ctx),
            state_bytes=sizes.state,
            scratch_bytes=sizes.scratch + sizes.copies,
            total_bytes=sizes.total,
            budget_bytes=own.budget.bytes,
            max_ctx=own.max_ctx(ctx),
            verdict=verdict if compressed.plan.fits(ctx) else "too large",
        )

    uncompressed = plans.chosen.types == PRESETS["off"]
    compressed = next(iter(plans.presets.values())) if uncompressed else plans.chosen
    return FitReport(
        **asdict(one(plans.chosen, compressed)),
        engine=route.engine,
        nodes=plans.nodes,
        presets={name: one(setting, setting) for name, setting in plans.presets.items()},
        budget_source=plan.budget.source,
        layers=plans.layers,
        notes=notes,
    )


def _llama_cpp_plans(files: GgufModel, route: routing.Route, options: ModelOptions) -> _Plans:
    from ..fallback.builds import Build
    from ..fallback.settings import MemoryEstimator

    planner = MemoryEstimator(files, route.build or Build(None, []), options)
    available, exact = set(planner.available_types()), planner.plan(PRESETS["off"])
    listed = {"q8_0": ("q8_0", "q8_0")} | PRESETS
    presets = {n: _Setting(t, planner.plan(t)) for n, t in listed.items() if available >= set(t)}
    chosen = _Setting(planner.types(), planner.plan(planner.types()))
    note = f"It runs on llama.cpp ({route.reason}), whose scratch is an estimate."
    return _Plans(chosen, presets, lambda ctx: exact.sizes(ctx).kv, planner.layer_kinds(), [note])


def _native_plans(source: catalog.Metadata, options: ModelOptions, nodes: int | None) -> _Plans:
    from ..gguf_import.repack import repacked_bytes
    from ..kv_cache.settings import CacheSettings
    from ..native.calibration import auto_preset
    from ..native.loading.identity import model_key
    from ..native.loading.load_plan import LoadPlan
    from ..native.mlx_lm_adapter import checkpoint

    files, notes, weights = source.files, [], None
    if isinstance(files, ModelFolder) and source.hub_weights_bytes is None and files.weight_files:
        outline = checkpoint.lazy_model(files, options)
    else:
        outline = checkpoint.model_from_config(files)
        if isinstance(files, GgufModel):
            weights = None if options.weights else repacked_bytes(files)
        elif files.weights_type == "fp8" and not any("scales" in m for m in outline.modules()):
            notes.append("Its 8-bit floats are widened to 16 bits when they are loaded.")
        elif files.text_config.keys() & {"quantization", "quantization_config"}:
            weights = source.hub_weights_bytes  # a config does not say which layers are quantized
            if not weights:
                notes.append("With no weight files, the size of quantized weights is an estimate.")
        elif not files.weights_type:
            notes.append("The config names no dtype, so weights are taken to be 16-bit.")
        if files.defaulted:
            notes.append(
                f"The config leaves {', '.join(files.defaulted)} to transformers' defaults."
            )
    if options.hostfile and not nodes:
        from ..native.cluster import hostfile  # pydantic is slow to import

        nodes = len(hostfile.read(options.hostfile).hosts)
    nodes = nodes or 1
    plan = LoadPlan(files, outline, options, model_key(files, options), weights, nodes=nodes)
    if plan.split:
        notes.append(
            f"It is split by {plan.split.method} over {nodes} machines. Sizes are the fullest "
            "one's, and each is taken to have this budget."
        )
    if not plan.backend.can_measure and options.kernels == "auto":
        notes.append(f"{SLOW} The CPU kernels cannot run it: {plan.backend.reason}.")
    if not (expected := plan.expected):
        notes.append("At the first load, auto may choose a finer cache if the model needs one.")
    elif plan.auto and not plan.backend.can_measure:
        notes.append(f"Here auto takes {expected.name}: {auto_preset.WHY_SAFE}.")
    if not (paged := plan.structure.paged):
        notes.append(f"Its cache cannot be compressed: {plan.structure.why_not_paged}.")

    def setting(settings: CacheSettings) -> _Setting:
        return _Setting((settings.type_k, settings.type_v), plan.memory(settings))

    presets = {n: setting(CacheSettings(*t)) for n, t in PRESETS.items() if paged or n == "off"}
    chosen = setting(expected or plan.asked)
    return _Plans(chosen, presets, plan.f16_bytes, plan.structure.layer_kinds, notes, nodes)
