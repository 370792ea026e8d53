"""What the decoder tells the attention kernels about a batch. All fields are 64-bit integers."""

from typing import Any, NamedTuple

from ..turboquant.layout import PageFormat, PageLayout
from .vector import I16, I32, Pointer, Value


class CacheView(NamedTuple):
    """A `kernels.Window`: one layer of one sequence."""

    key_pages: int
    value_pages: int
    exact_keys: int
    exact_values: int
    capacity: int
    exact_rows: int
    shift: int  # see `kernels.exact_shift`
    first_due: int
    end_due: int


class Tile(NamedTuple):
    """Consecutive tokens of one sequence that read the same pages."""

    sequence: int
    first_token: int  # in the batch
    tokens: int
    position: int  # of the first token
    pages: int


class LayerArguments(NamedTuple):
    """The arguments of every step between a layer's qkv and output projections."""

    views: int  # a CacheView for each sequence
    tiles: int
    batch: int  # a Batch
    heads: int  # KV heads
    group: int  # query heads for each of them
    qkv: int  # floats (tokens, query heads + 2 * heads, dim)
    angles: int  # floats (tokens, dim): cosines, then sines
    head_norms: int  # floats: the queries' norm weights, the keys', epsilon; or 0
    balances: int  # this and the next are a `Shaping`, or 0 for float16 keys
    metric: int
    constants: int  # floats: the softmax scale times log2(e), Sparse V's budget
    partials: int  # floats (splits, tokens, query heads, dim + LANES)
    out: int  # floats (tokens, query heads, dim)
    counts: int  # for each thread, a cache line of int64: pages met, pages whose values were read
    scratch: int
    scratch_stride: int  # bytes for each thread


class Batch(NamedTuple):
    tiles: int
    splits: int  # how many tasks share the pages of one tile and head


def format_name(page_format: PageFormat) -> str:
    """Kernels are specialised by a string, which numba can carry as a constant."""
    return f"{page_format.type_k} {page_format.type_v} {page_format.dim} {page_format.qjl:d}"


def named_format(name: str) -> PageFormat:
    type_k, type_v, dim, qjl = name.split()
    return PageFormat(type_k, type_v, int(dim), qjl == "1")


def page_at(view: Any, layout: PageLayout, head: Value, page: Value) -> Pointer:
    pages = view.key_pages if layout.planes[0].lanes_are_tokens else view.value_pages
    return Pointer(pages, I32) + (head * view.capacity + page) * layout.words


def balance_at(a: Any, layout: PageLayout, head: Value, plane: int) -> Pointer:
    return Pointer(a.balances) + (head * len(layout.planes) + plane) * layout.dim


def exact_rows_at(view: Any, dim: int, head: Value, row: Value | int) -> tuple[Pointer, Pointer]:
    """Keys and values, as float16 bits."""
    offset = (head * view.exact_rows + row) * dim
    return Pointer(view.exact_keys, I16) + offset, Pointer(view.exact_values, I16) + offset
