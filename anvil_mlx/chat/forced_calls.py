"""Makes a model call a tool, where a request requires one.

Engines enforce only JSON, so after its own opening marker every model writes such a call as JSON.
"""

import json
from collections.abc import Sequence

from ..errors import AnvilError
from .events import Arguments, ToolCall
from .params import GenerationParams
from .reader import Parsing, Reader
from .tool_formats import Emit, Tool, stream_json_object, stream_json_string
from .tool_schemas import well_formed

# With one of these, an object may have keys that its `properties` do not list.
_MORE_KEYS = {"$ref", "allOf", "anyOf", "oneOf", "const", "enum", "minProperties"}


def call_schema(params: GenerationParams) -> dict[str, object]:
    """The schema of {"name": ..., "arguments": {...}}, for the tools that may be called."""
    tools = [tool for tool in params.tools if params.tool_name in (None, tool.name)]
    if not tools:
        raise AnvilError(
            f"tool_choice asks for {params.tool_name or 'a tool'}, which is not among the tools."
        )
    calls, definitions = [], {}
    for number, tool in enumerate(tools):
        place = f"#/$defs/tool{number}"
        definitions[f"tool{number}"] = _arguments_schema(tool, place)
        properties = {"name": {"const": tool.name}, "arguments": {"$ref": place}}
        calls.append(
            {
                "type": "object",
                "properties": properties,
                "required": list(properties),
                "additionalProperties": False,
            }
        )
    return {"anyOf": calls, "$defs": definitions}


def parse_forced_call(reader: Reader, emit: Emit, tools: Sequence[Tool]) -> Parsing[None]:
    """Parses JSON that obeys `call_schema`. A marker inside it is only text."""
    yield from reader.gather('"name"')
    yield from reader.gather('"')
    name: list[str] = []
    yield from stream_json_string(reader, name.append)
    if (yield from reader.gather("{"))[1]:
        emit(ToolCall(json.loads('"' + "".join(name))))
        yield from stream_json_object(reader, lambda text: emit(Arguments(text)))
    yield from reader.gather()


def _arguments_schema(tool: Tool, place: str) -> dict[str, object]:
    schema = well_formed(tool.parameters, place)
    for key in "$id", "$schema":  # they belong to a root, and would change what "#" refers to
        schema.pop(key, None)
    unlisted = set(schema.get("required", ())) - set(schema.get("properties", ()))
    if not unlisted and _MORE_KEYS.isdisjoint(schema):
        schema.setdefault("additionalProperties", False)
    return schema | {"type": "object"}
