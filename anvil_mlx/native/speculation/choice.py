"""What `--draft` means for a model. Whatever cannot work is refused here, before any request."""

from dataclasses import dataclass

import mlx.nn as nn
from mlx_lm.tokenizer_utils import TokenizerWrapper

from ...errors import OptionError
from ...store import catalog, open_files
from ...store.files import ModelFiles
from ..mlx_lm_adapter import checkpoint, rollback
from ..mlx_lm_adapter.structure import ModelStructure
from ..mtp import gemma_assistant, nextn
from ..mtp.head import MtpHead


@dataclass(frozen=True)
class Drafts:
    name: str  # as the flag would spell it
    lookup: bool = False
    mtp: MtpHead | None = None  # with lazy weights
    draft_model: ModelFiles | None = None
    mtp_files: ModelFiles | None = None  # where they are not the model's own


def choose(
    asked: str,
    files: ModelFiles,
    model: nn.Module,
    structure: ModelStructure,
    may_download: bool = True,
    nodes: int = 1,
) -> Drafts:
    if asked == "off":
        return Drafts("off")
    if obstacle := rollback.why_no_rollback(model, structure):
        if asked == "auto":
            return Drafts("off")
        raise OptionError(f"This model cannot use --draft {asked}: {obstacle}.")
    if asked == "lookup":
        return Drafts("lookup", lookup=True)
    if asked in ("auto", "mtp"):
        head = (
            _nextn(files, model, structure)
            if nextn.suits(model) and (nodes == 1 or asked == "mtp")
            else None
        )
        if asked == "auto":
            return Drafts("mtp+lookup" if head else "lookup", lookup=True, mtp=head)
        if not head:
            raise OptionError(
                "This model's files hold no MTP head. Name the head's own folder or repository "
                "with --draft, or use --draft lookup."
            )
        return _on_one_machine(Drafts("mtp", mtp=head), nodes)

    other = open_files(catalog.resolve(asked, may_download=may_download).path)
    kind = other.config["model_type"]
    if kind == "gemma4_assistant" and gemma_assistant.suits(model):
        other.check()
        head = gemma_assistant.GemmaAssistant(
            model, structure, checkpoint.tensors(other), other.config
        )
    elif kind.endswith("_mtp") and nextn.suits(model):
        head = _nextn(other, model, structure, alone=True)
    elif kind.endswith(("_assistant", "_mtp")):
        raise OptionError(
            f"{asked} is a {kind} head, which cannot draft for {files.config['model_type']}."
        )
    else:
        return Drafts(asked, draft_model=other)
    if not head:
        raise OptionError(f"{asked} holds no MTP head.")
    return _on_one_machine(Drafts(asked, mtp=head, mtp_files=other), nodes)


def check_same_tokenizer(name: str, ours: TokenizerWrapper, theirs: TokenizerWrapper) -> None:
    """Added tokens may differ: a wrong guess at one costs only time."""
    base = [t.backend_tokenizer.get_vocab(with_added_tokens=False) for t in (ours, theirs)]
    if base[0] != base[1]:
        raise OptionError(f"{name} has another tokenizer, so it cannot draft for this model.")


def _on_one_machine(drafts: Drafts, nodes: int) -> Drafts:
    if nodes > 1:
        raise OptionError("An MTP head cannot draft across machines. Use --draft lookup.")
    return drafts


def _nextn(
    files: ModelFiles, model: nn.Module, structure: ModelStructure, alone: bool = False
) -> MtpHead | None:
    """By its tensors: configs go on naming a head that a conversion has dropped."""
    weights = checkpoint.tensors(files, "" if alone else "mtp.")
    if not any(name.endswith(nextn.MARK) for name in weights):
        return None
    # Files in transformers' layout, which the convolutions show, store every norm less 1.
    convolutions = list(checkpoint.tensors(files, "conv1d.weight").values())
    zero_centred = (
        convolutions[0].shape[-1] != 1 if convolutions else any("mtp." in n for n in weights)
    )
    return nextn.NextN(model, structure, weights, zero_centred)
