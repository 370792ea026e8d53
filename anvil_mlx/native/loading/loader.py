"""From a model's files to a runner that is ready to generate."""

import logging
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import mlx.nn as nn

from ...derived.keys import key
from ...errors import OptionError
from ...memory.budget import release_freed_memory, usable_cores, wire
from ...memory.plan import MemoryPlan
from ...options import ModelOptions
from ...store.files import ModelFiles
from ..backends.kernel_choice import MlxKernelChoice
from ..calibration import auto_preset, key_profiles
from ..cluster.runner import ClusterRunner
from ..mlx_lm_adapter import checkpoint, rollback
from ..mlx_lm_adapter.structure import ModelStructure
from ..runners.base import EXACT, CacheSettings, Runner
from ..runners.mlx_runner import MlxRunner
from ..speculation.choice import check_same_tokenizer
from ..speculation.draft_model import DraftModel
from ..speculation.lookup import Lookup
from ..speculation.speculator import Drafter
from .identity import Changes, files_key, model_key
from .load_plan import DRAFT_CACHE, LoadPlan, cache_settings, draft_options

if TYPE_CHECKING:
    from ..cluster.hostfile import Hostfile

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class LoadedModel:
    name: str
    reason: str  # why it runs on this engine
    files: ModelFiles
    options: ModelOptions
    runner: Runner
    tokenizer: Any  # mlx-lm's TokenizerWrapper
    structure: ModelStructure
    settings: CacheSettings
    plan: MemoryPlan
    ctx: int
    most_snapshots: int  # that a sequence may hold
    ranks: int
    draft: str
    drafters: list[Drafter]
    why_no_drafts: str | None
    identity: str  # a key of all that its caches depend on, beside their settings and tokens


def load(
    files: ModelFiles, options: ModelOptions, changes: Changes | None = None, reason: str = ""
) -> LoadedModel:
    changes, name = changes or Changes(), files.name
    source, hosts = str(files.path), _hosts(options, changes)
    nodes = len(hosts.hosts) if hosts else 1
    stored = model_key(files, options, changes)
    files = checkpoint.loadable(files, options, nodes)
    files.check()
    files.config.update(changes.model_config)
    model = checkpoint.lazy_model(files, options)
    if changes.adapter_path:
        checkpoint.fuse_adapter(model, changes.adapter_path)
    load_plan = LoadPlan(files, model, options, may_download=True, nodes=nodes)
    settings = cache_settings(load_plan.structure, options)
    identity = load_plan.identity(stored)
    record = auto_preset.Record(identity, name)
    auto = settings.compressed and not options.explicit_types
    expected = (auto and load_plan.expected(settings, record)) or settings
    cluster = ClusterRunner(hosts, source, files, options) if hosts else None
    load_plan.budget = cluster.budget if cluster else load_plan.budget
    load_plan.plan(expected).checked_ctx(options.ctx)

    tokenizer = checkpoint.tokenizer_of(files, options.trust_remote_code, changes.tokenizer_config)
    drafters = _make_drafters(load_plan, options, tokenizer)
    why_no_drafts = rollback.why_no_rollback(model, load_plan.structure)
    if cluster and load_plan.split:
        cluster.load(load_plan.split, load_plan.bits)
    runner = cluster or _make_runner(model, load_plan, options)
    runner.kernels(expected)  # a named kernel set that fails should do so before the slow parts
    if load_plan.structure.paged:
        sample = tokenizer.encode(key_profiles.sample_text())
        if cluster:
            cluster.calibrate(sample)
        else:
            runner.profiles = key_profiles.remembered(
                identity,
                name,
                lambda: key_profiles.measure(runner, model, load_plan.structure, sample),
            )
        if not load_plan.too_slow_to_measure:
            check = auto_preset.PrecisionCheck(record, runner, sample)
            settings = check.choose(settings) if auto else check.obey(settings)
            runner.forget_caches()
        elif auto:
            settings = expected
            log.warning("auto chose %s for this run: %s.", settings.name, auto_preset.WHY_SAFE)

    plan = load_plan.plan(settings, runner.kernels(settings))  # either may have changed by now
    ctx = plan.checked_ctx(options.ctx)
    _remark_on_context(ctx, files, plan, options)
    runner.new_cache(settings)  # compiles its kernels now, and not in the first request
    release_freed_memory()
    drafts = load_plan.drafts
    return LoadedModel(
        name=name,
        reason=reason,
        files=files,
        options=options,
        runner=runner,
        tokenizer=tokenizer,
        structure=load_plan.structure,
        settings=settings,
        plan=plan,
        ctx=ctx,
        most_snapshots=load_plan.most_snapshots,
        ranks=nodes,
        draft=drafts.name,
        drafters=drafters,
        why_no_drafts=why_no_drafts,
        identity=key(
            identity, bool(drafts.head), drafts.head_files and files_key(drafts.head_files)
        ),
    )


def as_drafter(name: str, small: LoadedModel, tokenizer: Any, vocabulary: int) -> Drafter:
    check_same_tokenizer(name, tokenizer, small.tokenizer)
    settings = DRAFT_CACHE if small.structure.paged else EXACT
    return DraftModel(small.runner, settings, min(vocabulary, small.structure.vocabulary))


def _hosts(options: ModelOptions, changes: Changes) -> "Hostfile | None":
    if not options.hostfile:
        if options.split != "auto":
            raise OptionError("--split is for several machines. Name them with --hostfile.")
        return None
    if changes.model_config or changes.adapter_path:
        raise OptionError("With a hostfile, a model takes no adapter and no changes to its config.")
    if options.disk_cache not in (0, ModelOptions.disk_cache):
        raise OptionError(
            "With --hostfile, prompts are cached in memory only. Leave out --disk-cache."
        )
    from ..cluster import hostfile  # pydantic is slow to import

    return hostfile.read(options.hostfile)


def _make_drafters(load_plan: LoadPlan, options: ModelOptions, tokenizer: Any) -> list[Drafter]:
    drafts = load_plan.drafts
    if files := drafts.draft_model:
        small = load(files, replace(draft_options(options, files), preset="off", ctx=1))
        return [as_drafter(drafts.name, small, tokenizer, load_plan.structure.vocabulary)]
    return [drafter for drafter in (drafts.head, drafts.lookup and Lookup()) if drafter]


def _make_runner(model: nn.Module, load_plan: LoadPlan, options: ModelOptions) -> Runner:
    if load_plan.kernels == "cpu":
        from ..runners.cpu_runner import CpuRunner

        return CpuRunner(model, options.threads or usable_cores(), load_plan.bits)
    if load_plan.obstacle:
        log.warning(
            "Using the reference ops, which are slow. No CPU kernels: %s.", load_plan.obstacle
        )
    checkpoint.load_weights(model, load_plan.bits)
    if head := load_plan.drafts.head:
        checkpoint.load_weights(head.module, load_plan.bits)
    if options.wire:
        wire(model, *([head.module] if head else []))
    return MlxRunner(
        model, load_plan.structure, MlxKernelChoice(load_plan.attention, options.kernels), head
    )


def _remark_on_context(
    ctx: int, files: ModelFiles, plan: MemoryPlan, options: ModelOptions
) -> None:
    if files.max_ctx and ctx > files.max_ctx:
        log.warning(
            "This model was made for %d tokens, and reads badly beyond them.", files.max_ctx
        )
    elif not options.ctx and ctx < plan.model_limit:
        log.info(
            "Memory allows %d of the model's %d tokens, in %s.", ctx, plan.model_limit, plan.budget
        )
