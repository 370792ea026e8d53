"""From a model's files to a runner that is ready to generate."""

import logging
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import mlx.nn as nn

from ...derived.keys import key
from ...errors import OptionError
from ...memory.budget import release_freed_memory, usable_cores, wire
from ...memory.plan import Plan
from ...options import ModelOptions
from ...store.files import ModelFiles
from ..backends.kernel_choice import MlxKernelChoice
from ..calibration import auto_preset, key_profiles
from ..cluster.runner import ClusterRunner
from ..mlx_lm_adapter import checkpoint, rollback
from ..mlx_lm_adapter.structure import Anatomy
from ..runners.base import EXACT, CacheSettings, Runner
from ..runners.mlx_runner import MlxRunner
from ..speculation.choice import check_same_tokenizer
from ..speculation.draft_model import SmallModel
from ..speculation.lookup import Lookup
from ..speculation.speculator import Drafter
from .identity import Changes, files_key, model_key
from .load_plan import DRAFT_CACHE, Blueprint, cache_settings, draft_options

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
    anatomy: Anatomy
    settings: CacheSettings
    plan: Plan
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
    model = checkpoint.read_model(files, options)
    if changes.adapter_path:
        checkpoint.fuse_adapter(model, changes.adapter_path)
    blueprint = Blueprint(files, model, options, may_download=True, nodes=nodes)
    settings = cache_settings(blueprint.anatomy, options)
    identity = blueprint.identity(stored)
    record = auto_preset.Record(identity, name)
    auto = settings.compressed and not options.explicit_types
    expected = (auto and blueprint.expected(settings, record)) or settings
    cluster = ClusterRunner(hosts, source, files, options) if hosts else None
    blueprint.budget = cluster.budget if cluster else blueprint.budget
    blueprint.plan(expected).checked_ctx(options.ctx)

    tokenizer = checkpoint.read_tokenizer(
        files, options.trust_remote_code, changes.tokenizer_config
    )
    drafters = _make_drafters(blueprint, options, tokenizer)
    why_no_drafts = rollback.why_no_rollback(model, blueprint.anatomy)
    if cluster and blueprint.split:
        cluster.load(blueprint.split, blueprint.bits)
    runner = cluster or _make_runner(model, blueprint, options)
    runner.kernels(expected)  # a named kernel set that fails should do so before the slow parts
    if blueprint.anatomy.paged:
        sample = tokenizer.encode(key_profiles.sample_text())
        if cluster:
            cluster.calibrate(sample)
        else:
            runner.profiles = key_profiles.remembered(
                identity,
                name,
                lambda: key_profiles.measure(runner, model, blueprint.anatomy, sample),
            )
        if not blueprint.too_slow_to_measure:
            check = auto_preset.PrecisionCheck(record, runner, sample)
            settings = check.choose(settings) if auto else check.obey(settings)
            runner.forget_caches()
        elif auto:
            settings = expected
            log.warning("auto chose %s for this run: %s.", settings.name, auto_preset.WHY_SAFE)

    plan = blueprint.plan(settings, runner.kernels(settings))  # either may have changed by now
    ctx = plan.checked_ctx(options.ctx)
    _remark_on_context(ctx, files, plan, options)
    runner.new_cache(settings)  # compiles its kernels now, and not in the first request
    release_freed_memory()
    drafts = blueprint.drafts
    return LoadedModel(
        name=name,
        reason=reason,
        files=files,
        options=options,
        runner=runner,
        tokenizer=tokenizer,
        anatomy=blueprint.anatomy,
        settings=settings,
        plan=plan,
        ctx=ctx,
        most_snapshots=blueprint.most_snapshots,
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
    settings = DRAFT_CACHE if small.anatomy.paged else EXACT
    return SmallModel(small.runner, settings, min(vocabulary, small.anatomy.vocabulary))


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


def _make_drafters(blueprint: Blueprint, options: ModelOptions, tokenizer: Any) -> list[Drafter]:
    drafts = blueprint.drafts
    if files := drafts.small_model:
        small = load(files, replace(draft_options(options, files), preset="off", ctx=1))
        return [as_drafter(drafts.name, small, tokenizer, blueprint.anatomy.vocabulary)]
    return [drafter for drafter in (drafts.head, drafts.lookup and Lookup()) if drafter]


def _make_runner(model: nn.Module, blueprint: Blueprint, options: ModelOptions) -> Runner:
    if blueprint.kernels == "cpu":
        from ..runners.cpu_runner import CpuRunner

        return CpuRunner(model, options.threads or usable_cores(), blueprint.bits)
    if blueprint.obstacle:
        log.warning(
            "Using the reference ops, which are slow. No CPU kernels: %s.", blueprint.obstacle
        )
    checkpoint.materialise(model, blueprint.bits)
    if head := blueprint.drafts.head:
        checkpoint.materialise(head.module, blueprint.bits)
    if options.wire:
        wire(model, *([head.module] if head else []))
    return MlxRunner(
        model, blueprint.anatomy, MlxKernelChoice(blueprint.attention, options.kernels), head
    )


def _remark_on_context(ctx: int, files: ModelFiles, plan: Plan, options: ModelOptions) -> None:
    if files.max_ctx and ctx > files.max_ctx:
        log.warning(
            "This model was made for %d tokens, and reads badly beyond them.", files.max_ctx
        )
    elif not options.ctx and ctx < plan.model_limit:
        log.info(
            "Memory allows %d of the model's %d tokens, in %s.", ctx, plan.model_limit, plan.budget
        )
