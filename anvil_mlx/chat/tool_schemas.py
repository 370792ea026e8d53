"""Tools' schemas, which come from many generators and are often slightly wrong."""

from collections.abc import Mapping
from typing import Any

from .cancellation import check_cancelled

_TYPES = ("null", "boolean", "integer", "number", "string", "array", "object")
# JSON Schema's keywords, by what they hold.
_SCHEMA_BY_NAME = {"properties", "patternProperties", "$defs", "definitions"}
_SCHEMA_LISTS = {"anyOf", "oneOf", "allOf", "prefixItems"}
_SCHEMAS = {"items", "additionalItems", "additionalProperties", "propertyNames", "not"}
_TEXTS = {"$ref", "$id", "$schema", "title", "description", "pattern", "format"}
_NUMBERS = {"minimum", "maximum", "multipleOf"} | {
    bound + what for bound in ("min", "max") for what in ("Length", "Items", "Properties")
}


def well_formed(schema: object, root: str = "#") -> Any:
    """Without the keywords whose value is null or of the wrong type, which constrain nothing.

    References are rewritten for a schema that will be at `root` in a larger one.
    """
    check_cancelled()
    if not isinstance(schema, Mapping):
        return schema if isinstance(schema, bool) else {}
    kept = {key: value for key, value in schema.items() if _is_valid(key, value)}
    for key, value in kept.items():
        if key in _SCHEMA_BY_NAME:
            kept[key] = {name: well_formed(inner, root) for name, inner in value.items()}
        elif key in _SCHEMA_LISTS | _SCHEMAS and isinstance(value, list):
            kept[key] = [well_formed(inner, root) for inner in value]
        elif key in _SCHEMAS:
            kept[key] = well_formed(value, root)
        elif key == "$ref" and (value == "#" or value.startswith("#/")):
            kept[key] = root + value[1:]
    return kept


def _is_valid(key: str, value: object) -> bool:
    if key in _SCHEMA_BY_NAME:
        return isinstance(value, Mapping)
    if key in _SCHEMA_LISTS or key == "enum":
        return isinstance(value, list) and bool(value)
    if key in _SCHEMAS:
        return isinstance(value, Mapping | bool) or (key == "items" and isinstance(value, list))
    if key in _TEXTS:
        return isinstance(value, str)
    if key in _NUMBERS:
        return type(value) in (int, float)
    if key == "required":
        return isinstance(value, list) and all(isinstance(name, str) for name in value)
    if key == "type":
        kinds = value if isinstance(value, list) else [value]
        return bool(kinds) and all(kind in _TYPES for kind in kinds)
    return value is not None or key in ("const", "default")
