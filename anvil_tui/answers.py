"""Shows an answer as it comes: progress for a long prompt, the text, then a closing line."""

import signal
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING

from anvil_mlx.chat.answer import Answer
from anvil_mlx.chat.attachments import Attachment
from anvil_mlx.chat.events import Content, Reasoning
from anvil_mlx.engine import Done, EngineInfo, Prefill
from anvil_mlx.units import format_bytes

from .terminal import console, say, write_answer

if TYPE_CHECKING:
    from rich.progress import Progress

_LONG_PROMPT = 512  # tokens


def stream(answer: Answer, info: EngineInfo, show_text: bool = True) -> Done:
    """Ctrl-C ends the answer and nothing else."""
    progress, reasoning = progress_bar(), False
    with _interrupt_cancels(answer), ExitStack() as shown:
        for event in answer:
            if isinstance(event, Prefill):
                if not progress.tasks and event.total - event.done > _LONG_PROMPT:
                    shown.enter_context(progress)
                    progress.add_task("Prefill", total=event.total, completed=event.done)
                for task in progress.task_ids:
                    progress.update(task, completed=event.done)
                continue
            shown.close()
            if isinstance(event, Reasoning) and show_text:
                say(event.text, end="")
                reasoning = True
            elif isinstance(event, Content) and show_text:
                if reasoning:
                    say("\n")
                reasoning = False
                write_answer(event.text)
    assert isinstance(event, Done)
    if reasoning:
        say("")
    if show_text and not answer.text.endswith("\n"):
        write_answer("\n")
    say(closing_line(event, info))
    return event


def closing_line(done: Done, info: EngineInfo) -> str:
    cached = f" ({done.cached_tokens:,} cached)" if done.cached_tokens else ""
    parts = [
        f"{done.prompt_tokens:,} prompt tokens{cached} at {done.prefill_tps:,.0f} tok/s",
        f"{done.generated_tokens:,} generated at {done.decode_tps:,.1f} tok/s",
        f"cache {format_bytes(done.cache_bytes)} (fp16: {format_bytes(done.cache_bytes_f16)})",
    ]
    if done.drafted:
        parts.append(f"{done.accepted:,} of {done.drafted:,} drafted accepted")
    if done.finish_reason != "stop":
        parts.append(why_short(done, info))
    return " · ".join(parts)


def why_short(done: Done, info: EngineInfo) -> str:
    if done.finish_reason == "cancelled":
        return "stopped"
    full = done.prompt_tokens + done.generated_tokens >= info.ctx
    return "cut short: the context is full" if full else "cut short by --max-tokens"


def attachment_line(attachment: Attachment) -> str:
    cost = "counting…" if attachment.tokens is None else f"{attachment.tokens:,} tokens"
    skipped = f" · left out {attachment.skipped} that cannot be read as UTF-8"
    return f"+ {attachment.name} · {cost}{skipped if attachment.skipped else ''}"


def progress_bar() -> "Progress":
    """Shown only on a terminal, and gone when it ends."""
    from rich import progress

    return progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(),
        console=console(),
        transient=True,
        redirect_stdout=False,
        disable=not console().is_terminal,
    )


@contextmanager
def _interrupt_cancels(answer: Answer) -> Iterator[None]:
    previous = signal.signal(signal.SIGINT, lambda *_: answer.cancel())
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)
