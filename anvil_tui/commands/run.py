"""run: one answer, or a chat."""

import io
import os
import sys
from contextlib import closing
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from anvil_mlx.activity import in_effect
from anvil_mlx.chat.answer import Answer
from anvil_mlx.chat.attachments import attach, read_text
from anvil_mlx.chat.conversation import Conversation
from anvil_mlx.chat.params import params_from
from anvil_mlx.engine import Engine
from anvil_mlx.errors import AnvilError
from anvil_mlx.options import ALL_GROUPS
from anvil_mlx.store import catalog, chats, registry

from ..answers import stream
from ..flags import AsJson, Flags, ModelName, as_typed, takes_flags
from ..session import Session
from ..starting import start_engine
from ..terminal import print_json, say


@takes_flags(*ALL_GROUPS)
def run(
    model: ModelName,
    prompt: Annotated[
        str | None, typer.Option("--prompt", "-p", metavar="TEXT", help="Answer this and exit.")
    ] = None,
    files: Annotated[
        list[Path] | None,
        typer.Option("--file", "-f", metavar="PATH", help="Attach a file or a folder. Repeatable."),
    ] = None,
    raw: Annotated[
        bool, typer.Option("--raw", help="Continue the prompt, with no chat template.")
    ] = False,
    save: Annotated[
        bool, typer.Option("--save", help="Keep the options given as this model's defaults.")
    ] = False,
    resume: Annotated[
        str | None, typer.Option(metavar="ID|last", help="Go on with a chat from `anvil chats`.")
    ] = None,
    plain: Annotated[bool, typer.Option("--plain", help="Chat on plain lines.")] = False,
    as_json: AsJson = False,
    *,
    flags: Flags,
) -> None:
    """Chat with a model, or answer -p or piped input on stdout."""
    attachments = [attach(file) for file in files or []]
    for skipping in (attachment for attachment in attachments if attachment.skipped):
        say(f"{skipping.name}: left out {skipping.skipped} that cannot be read as UTF-8.", "yellow")
    parts = [attachment.text for attachment in attachments]
    if not sys.stdin.isatty() and (piped := read_text(sys.stdin.buffer, "The piped input")).strip():
        parts.append(piped if raw else piped.removesuffix("\n"))
    if prompt:
        parts.append(read_text(io.BytesIO(os.fsencode(prompt)), "The prompt"))
    chatting = sys.stdin.isatty() and prompt is None and not (as_json or raw)

    entry = catalog.resolve(model, flags)
    if not (chatting or parts or save):
        raise AnvilError("There is no prompt. Give -p TEXT, pipe text in, or chat in a terminal.")
    if save and not entry.name:
        raise AnvilError(f"--save needs a registered model. Run `anvil add {model}` first.")
    if resume and not chatting:
        raise AnvilError("--resume needs a chat in a terminal, with no -p.")
    session = Session(entry, attachments, chats.find(resume) if resume else None)
    if chatting and sys.stdout.isatty() and not (plain or save or os.environ.get("TERM") == "dumb"):
        from ..apps import run_chat

        return run_chat(session)
    with closing(start_engine(entry)) as engine:
        if save:  # only now, so that options which do not load are never kept
            _save(entry.name, flags)
        if chatting:
            from ..line_chat import LineChat

            LineChat(session, engine).run()
        elif parts:
            _answer_once(engine, "\n\n".join(parts), entry.flags, raw, as_json)
    return None


def _save(name: str, flags: Flags) -> None:
    kept = {key: value for key, value in flags.items() if key != "trust_remote_code"}
    registry.save_flags(name, kept)
    say(f"Saved for {name}: {as_typed(registry.get(name).flags) or 'no flags'}")
    if kept != flags:
        say(
            "--trust-remote-code is never saved, since a later pull may bring other code.", "yellow"
        )


def _answer_once(engine: Engine, prompt: str, flags: Flags, raw: bool, as_json: bool) -> None:
    answer = (
        Answer.to_text(engine, prompt, params_from(flags))
        if raw
        else Conversation(engine, flags).ask(prompt, system=flags.get("system"))
    )
    done = stream(answer, engine.info, show_text=not as_json)
    if as_json:
        texts = {"text": answer.text, "reasoning": answer.reasoning}
        print_json(texts | asdict(done) | in_effect(engine))
    if done.finish_reason == "cancelled":
        raise typer.Exit(130)
