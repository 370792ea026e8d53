"""Makes a model call a tool, where a request requires one."""

import json
import re
from dataclasses import replace
from typing import Any

from ..errors import AnvilError
from .tool_formats import Tool, ToolFormat
from .wishes import Wishes


def force_call(calls: ToolFormat, wishes: Wishes) -> tuple[str, Wishes]:
    """(the start of a call, to put in the model's mouth; the wishes for the rest of it)."""
    tools = [tool for tool in wishes.tools if wishes.tool_name in (None, tool.name)]
    if not tools:
        raise AnvilError(
            f"tool_choice asks for {wishes.tool_name or 'a tool'}, which is not among the tools."
        )
    if calls.after_name is None:
        return calls.opening, replace(wishes, schema=_call_schema(tools))
    if wishes.tool_name and not calls.after_name:
        raise AnvilError("This model's tool format cannot be held to one named tool.")
    name = tools[0].name + calls.after_name if len(tools) == 1 and calls.after_name else ""
    return calls.opening + name, replace(wishes, schema=None)


def _call_schema(tools: list[Tool]) -> dict[str, Any]:
    """References start from the root, so each tool's definitions move there, under its number."""
    calls = []
    definitions: dict[str, Any] = {}
    for number, tool in enumerate(tools):
        text = re.sub(
            r'("\$ref": "#/)(\$defs|definitions)/',
            rf"\1$defs/t{number}-",
            json.dumps(tool.parameters),
        )
        arguments = {"type": "object", "additionalProperties": False} | json.loads(text)
        own = arguments.pop("$defs", {}) | arguments.pop("definitions", {})
        definitions |= {f"t{number}-{name}": schema for name, schema in own.items()}
        properties = {"name": {"const": tool.name}, "arguments": arguments}
        calls.append(
            {
                "type": "object",
                "properties": properties,
                "required": list(properties),
                "additionalProperties": False,
            }
        )
    return {"anyOf": calls, "$defs": definitions}
