"""Groups a batch's rows by the expert that each has chosen, so that its weights are read once.

A row is one (token, slot). The table starts with a `Group` whose `rows` counts those that follow.
"""

from functools import cache
from typing import Generic, NamedTuple

from .compiler import CFunc, emitter, read_record, task
from .vector import I32, I64, Int, Pointer, Value
from .weights import read_index


class Group(NamedTuple, Generic[Int]):
    expert: Int
    start: Int  # in the order
    rows: Int


class RouteArguments(NamedTuple):
    choices: int  # floats (tokens, slots)
    stride: int
    slots: int
    experts: int
    groups: int  # room for experts + 1
    order: int  # int32 (tokens * slots)
    places: int  # int32 (experts)


@cache
def route_task() -> CFunc:
    """A counting sort, in one task."""

    @task()
    def route(arguments: int, tokens: int, index: int, tasks: int, thread: int) -> None:
        a = read_record(RouteArguments, arguments, 0)
        for expert in range(a.experts):
            _set(a.places, expert, 0)
        for placing in range(2):
            for row in range(tokens * a.slots):
                choice = a.choices + 4 * (row // a.slots * a.stride + row % a.slots)
                expert = read_index(choice, a.experts)
                if placing:
                    _set(a.order, _get(a.places, expert), row)
                _set(a.places, expert, _get(a.places, expert) + 1)
            if placing:
                return
            groups = start = 0
            for expert in range(a.experts):
                rows = _get(a.places, expert)
                _set(a.places, expert, start)
                if rows:
                    groups += 1
                    _write_group(a.groups, groups, Group(expert, start, rows))
                    start += rows
            _write_group(a.groups, 0, Group(groups, groups, groups))

    return route


@emitter
def _get(table: Pointer, index: Value) -> Value:
    return table.of(I32).scalar(index).convert("sext", I64)


@emitter
def _set(table: Pointer, index: Value, value: Value) -> None:
    table.of(I32).store(index, value.convert("trunc", I32))


@emitter
def _write_group(table: Pointer, index: Value, group: Group[Value]) -> None:
    for field, value in enumerate(group):
        table.of(I64).store(index * len(group) + field, value)
