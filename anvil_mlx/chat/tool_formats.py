"""How model families write a tool call. Each parser streams the arguments out as JSON."""

import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..engine import EngineInfo, ToolParser
from .events import Arguments, Content, Piece, ToolCall
from .reader import Parsing, Reader
from .tool_schemas import well_formed

Emit = Callable[[Piece], None]


@dataclass(frozen=True)
class Tool:
    name: str
    description: str
    parameters: Mapping[str, object]  # a JSON schema

    def declaration(self) -> dict[str, object]:
        return {"type": "function", "function": dict(vars(self))}


class ToolFormat(NamedTuple):
    start: str
    parse: Callable[[Reader, Emit, Sequence[Tool]], Parsing[None]]  # from just after `start`
    opening: str  # added to the prompt to force a call


def _escaped(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]


def _as_json(text: str) -> str:
    """A value that is not JSON, such as a date or a shell command, arrives as a string."""
    words = {"True": "true", "False": "false", "None": "null"}
    with suppress(ValueError, RecursionError):
        value = json.loads(words.get(text.strip(), text), strict=False)
        return json.dumps(value, ensure_ascii=False, allow_nan=False)
    return f'"{_escaped(text)}"'


def _emit_whole(call: Any, emit: Emit) -> None:
    """`call` is whatever a model wrote. If it is no call, this raises before it emits anything."""
    arguments = call.get("arguments", call.get("parameters")) or {}
    arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    text = json.dumps({**arguments}, ensure_ascii=False)
    emit(ToolCall(call["name"] + ""))  # a TypeError unless the name is text
    emit(Arguments(text))


def _parse_hermes(reader: Reader, emit: Emit, tools: Sequence[Tool]) -> Parsing[None]:
    """<tool_call>{"name": "f", "arguments": {...}}</tool_call>"""
    head, marker = yield from reader.gather('"arguments"', "</tool_call>")
    name = None
    with suppress(ValueError, LookupError, RecursionError, TypeError):
        name = json.loads(head + '"arguments": 0}')["name"] + ""
    head += marker if marker == '"arguments"' else ""
    if name and marker == '"arguments"' and (yield from reader.take(":", after_space=True)):
        head += ":"
        if (yield from reader.take("{", after_space=True)):
            emit(ToolCall(name))
            yield from stream_json_object(reader, lambda text: emit(Arguments(text)))
            yield from reader.gather("</tool_call>")
            return
    # Its keys are in another order, or its arguments are a string, or it is no call at all.
    if marker == '"arguments"':
        rest, marker = yield from reader.gather("</tool_call>")
        head += rest
    try:
        _emit_whole(json.loads(head, strict=False), emit)
    except (AttributeError, LookupError, RecursionError, TypeError, ValueError):
        emit(Content(f"<tool_call>{head}{marker or ''}"))


def stream_json_object(reader: Reader, write: Callable[[str], None]) -> Parsing[None]:
    """From just after its opening brace."""
    write("{")
    depth = 1
    while depth and (mark := (yield from reader.until("{", "}", '"', "</tool_call>", sink=write))):
        if mark == "</tool_call>":  # the model forgot to close it
            write("}" * depth)
            reader.unread = mark + reader.unread
            return
        write(mark)
        depth += {"{": 1, "}": -1}.get(mark, 0)
        if mark == '"':
            yield from stream_json_string(reader, write)


def stream_json_string(reader: Reader, write: Callable[[str], None]) -> Parsing[None]:
    """From just after its opening quote, up to and with its closing one."""
    while mark := (yield from reader.until('"', '\\"', "\\\\", "\n", "\t", sink=write)):
        write(_escaped(mark) if mark.isspace() else mark)
        if mark == '"':
            return


def _stream_as_string(reader: Reader, emit: Emit, *ends: str) -> Parsing[None]:
    """Plain text up to one of `ends`, written as a JSON string."""
    emit(Arguments('"'))
    yield from reader.until(*ends, sink=lambda text: emit(Arguments(_escaped(text))))
    emit(Arguments('"'))


def _parse_qwen_xml(reader: Reader, emit: Emit, tools: Sequence[Tool]) -> Parsing[None]:
    """<tool_call><function=f><parameter=x>\\nvalue\\n</parameter></function></tool_call>"""
    if not (yield from reader.take("<function=", after_space=True)):
        yield from _parse_hermes(reader, emit, tools)
        return
    name, _ = yield from reader.gather(">")
    emit(ToolCall(name.strip()))
    parameters = next((tool.parameters for tool in tools if tool.name == name.strip()), {})
    schemas = well_formed(parameters).get("properties", {})
    separator = ""
    emit(Arguments("{"))
    while (yield from reader.gather("<parameter=", "</tool_call>"))[1] == "<parameter=":
        key, _ = yield from reader.gather(">")
        emit(Arguments(f'{separator}"{_escaped(key)}": '))
        separator, ends = ", ", ("\n</parameter>", "</parameter>")
        yield from reader.take("\n")
        if _is_string(schemas.get(key)):
            yield from _stream_as_string(reader, emit, *ends)
        else:
            emit(Arguments(_as_json((yield from reader.gather(*ends))[0])))
    emit(Arguments("}"))


def _is_string(schema: object) -> bool:
    """Also one that may be null: "007" must never become a number."""
    if not isinstance(schema, Mapping):
        return False
    kinds = schema.get("type") or [
        s.get("type") for s in schema.get("anyOf", ()) if isinstance(s, Mapping)
    ]
    return kinds == "string" or [kind for kind in kinds if kind != "null"] == ["string"]


def _parse_gemma(reader: Reader, emit: Emit, tools: Sequence[Tool]) -> Parsing[None]:
    """<|tool_call>call:f{x:<|"|>value<|"|>,n:3}<tool_call|>"""
    quote, end = '<|"|>', "<tool_call|>"
    name, mark = yield from reader.gather("{", end)
    emit(ToolCall(name.strip().removeprefix("call:")))
    emit(Arguments("{"))
    closers, at_key = ["}"], True
    while closers and mark not in (end, None):
        bare, mark = yield from reader.gather(quote, end, *("{}[],:" if at_key else "{}[],"))
        if bare.strip():
            emit(Arguments(f'"{_escaped(bare.strip())}"' if at_key else _as_json(bare.strip())))
        if mark == quote:
            yield from _stream_as_string(reader, emit, quote)
        elif mark not in (end, None):
            emit(Arguments(mark))
            closers += {"{": "}", "[": "]"}.get(mark, "")
            closers = closers[:-1] if mark in "}]" else closers
            at_key = mark in "{," and closers[-1] == "}"
    if closers:
        emit(Arguments("".join(reversed(closers))))
    else:
        yield from reader.gather(end)


def _through_mlx_lm(parser: ToolParser) -> ToolFormat:
    """These calls arrive whole, when they end."""

    def parse(reader: Reader, emit: Emit, tools: Sequence[Tool]) -> Parsing[None]:
        text, end = yield from reader.gather(*filter(None, [parser.end]))
        try:
            calls = parser.parse(text, [tool.declaration() for tool in tools])
            for call in calls if isinstance(calls, list) else [calls]:
                _emit_whole(call, emit)
        except Exception:  # each of those parsers fails in its own way
            emit(Content(f"{parser.start}{text}{end or ''}"))

    return ToolFormat(parser.start, parse, parser.start)


HERMES = ToolFormat("<tool_call>", _parse_hermes, "<tool_call>\n")
QWEN_XML = ToolFormat("<tool_call>", _parse_qwen_xml, "<tool_call>\n")
GEMMA = ToolFormat("<|tool_call>", _parse_gemma, "<|tool_call>call:")


def own_tool_format(info: EngineInfo) -> ToolFormat | None:
    """None if the template knows no tools that Anvil can parse. It is then taught `HERMES`."""
    template = info.chat_template or ""
    if "<|tool_call>" in template:
        return GEMMA
    if "<tool_call>" in template and "<parameter=" in template:
        return QWEN_XML
    if "<tool_call>" in template and '"arguments"' in template.replace("\\", ""):
        return HERMES
    return _through_mlx_lm(info.tool_parser) if info.tool_parser and "tools" in template else None
