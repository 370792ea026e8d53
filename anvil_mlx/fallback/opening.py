"""Starts llama.cpp on a GGUF with Anvil's options."""

from pathlib import Path

from ..budget import usable_cores
from ..engine import EngineInfo
from ..errors import OptionError
from ..options import ModelOptions
from ..store import catalog
from ..store.gguf_model import CONTROL, GgufModel, is_gguf
from .builds import Build
from .engine import Launch, LlamaCppEngine
from .settings import Planner

# The turbo build would otherwise change some layers' types, and Anvil's report would be untrue.
_TURBO_ENV = {"TURBO_AUTO_ASYMMETRIC": "0", "TURBO_LAYER_ADAPTIVE": "0"}
_HOST_CACHE_MIB = 2048  # of prompts that have left their slots


def open_fallback(
    model: GgufModel, build: Build, options: ModelOptions, reason: str, slots: int
) -> LlamaCppEngine:
    model.check()
    planner = Planner(model, build, options)
    types = planner.types()
    plan = planner.plan(types)
    ctx = plan.checked_ctx(options.ctx)
    draft, draft_arguments = _draft(model, build, options.draft)
    if not options.sparse_v and types[1].startswith("turbo") and build.backend in ("cuda", "hip"):
        raise OptionError(
            "This build always skips values of a turbo cache. Leave out --no-sparse-v."
        )
    slots = slots if build.server else 1
    controls = model.tokens_of(CONTROL)
    info = EngineInfo(
        engine="llama.cpp",
        kernels=build.backend,
        reason=f"{build.name}; {reason}",
        ctx=ctx,
        type_k=types[0],
        type_v=types[1],
        draft=draft,
        vocabulary=len(model.metadata.get("tokenizer.ggml.tokens", ())),
        chat_template=model.chat_template,
        start_tokens=model.start_tokens,
        special_tokens=model.special_tokens,
        control_tokens=controls,
        sampling_defaults=model.sampling_defaults,
    )
    cells = min(plan.max_ctx(ctx * slots), ctx * slots)
    launch = Launch(
        info, plan, planner.plan(("f16", "f16")), slots, cells, options.threads or usable_cores()
    )
    if not build.server:
        if options.llama_args:
            raise OptionError(
                "--llama-args needs a llama-server, and only llama-cpp-python was found."
            )
        from .library_engine import LibraryEngine

        return LibraryEngine(launch, model.path)
    from .server_engine import ServerEngine

    command = server_command(model.path, build, launch) + draft_arguments + options.llama_words
    env = _TURBO_ENV | ({} if options.sparse_v else {"TURBO_SPARSE_V": "0"})
    ends = {model.metadata["tokenizer.ggml.tokens"][token] for token in model.end_tokens}
    return ServerEngine(
        launch,
        command,
        env,
        [token for token in controls if token not in ends and token in (model.chat_template or "")],
    )


def server_command(path: Path, build: Build, launch: Launch) -> list[str]:
    info, spare = launch.info, launch.plan.budget.bytes - launch.plan.sizes(launch.cells).total
    command: list[object] = [
        build.server,
        "--model",
        path,
        "--ctx-size",
        launch.cells,
        "--parallel",
        launch.slots,
    ]
    command += [
        "--threads",
        launch.threads,
        "--cache-type-k",
        info.type_k,
        "--cache-type-v",
        info.type_v,
    ]
    wished: list[list[object]] = [
        # Unless every slot can have a whole context, they share one pool of cells.
        ["--kv-unified"] * (launch.cells < info.ctx * launch.slots),
        ["--flash-attn", "on"] * (info.type_v != "f16"),
        [
            "--cache-ram",
            min(_HOST_CACHE_MIB, spare >> 20)
            if build.backend in ("cpu", "metal")
            else _HOST_CACHE_MIB,
        ],
        ["--n-gpu-layers", 999] * (not build.offers("--fit")),  # with --fit it offloads what fits
        ["--no-webui"],
        ["--offline"],
    ]
    command += [word for words in wished if words and build.offers(str(words[0])) for word in words]
    return list(map(str, command))


def _draft(model: GgufModel, build: Build, asked: str) -> tuple[str, list[str]]:
    """llama.cpp drafts at a fixed depth, so `auto` uses only a model's own head."""
    has_head = any(".nextn." in name for name in model.tensors)
    if asked == "off" or (asked == "auto" and not (has_head and build.offers("draft-mtp"))):
        return "off", []
    if asked == "mtp" and not has_head:
        raise OptionError("This model's files hold no MTP head. Use --draft lookup.")
    if asked in ("auto", "mtp"):
        kind, more = (
            "draft-mtp",
            ["--spec-draft-n-max", "2"] + ["-md", str(model.path)] * build.has_turbo,
        )
    elif asked == "lookup":
        kind, more = "ngram-simple", []
    else:
        if not is_gguf(other := catalog.resolve(asked).path):
            raise OptionError(f"On llama.cpp a draft model must be a GGUF, and {asked} is not.")
        is_head = "assistant" in GgufModel(Path(other)).architecture
        kind, more = (
            "draft-mtp" if is_head else "draft-simple",
            ["-md", other, "--spec-draft-n-max", "2" if is_head else "4"],
        )
    if not build.offers(kind):
        raise OptionError(f"{build.name} cannot do --draft {asked}: it has no {kind}.")
    return "mtp" if asked == "auto" else asked, ["--spec-type", kind, *more]
