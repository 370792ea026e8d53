"""A dense decoder (Llama, Mistral, Qwen2, Qwen3) as a program for the thread pool."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.typing import NDArray

from ..kernels.interface import CPU_CHUNK, LayerSpec
from . import matmul
from .attention_steps import (
    AttentionSteps,
    BatchProgram,
    Floats,
    PlannedStep,
    Windows,
    Work,
    token_tasks,
)
from .compiler import address, allocate, compiled
from .matmul import ADD, STORE, SWIGLU
from .pool import Pool
from .weights import Matrix, read_row


@dataclass(frozen=True)
class LayerWeights:
    """Each norm is its weights followed by its epsilon."""

    attention_norm: Floats
    qkv: Matrix
    head_norms: Floats | None  # the queries' weights, the keys', epsilon
    output: Matrix
    mlp_norm: Floats
    gate_up: Matrix  # interleaved
    down: Matrix


@dataclass(frozen=True)
class DecoderWeights:
    embedding: Matrix
    layers: list[LayerWeights]
    norm: Floats
    lm_head: Matrix
    vocabulary: int
    query_heads: int
    kv_heads: int
    head_size: int

    @property
    def nbytes(self) -> int:
        matrices = [m for w in self.layers for m in (w.qkv, w.output, w.gate_up, w.down)]
        matrices += [self.embedding, self.lm_head]  # one matrix, if they are tied
        return sum({id(m): m.words.nbytes for m in matrices}.values())


class Decoder:
    """Owns the activations, so it takes one caller at a time."""

    def __init__(self, weights: DecoderWeights, specs: Sequence[LayerSpec], pool: Pool) -> None:
        self.specs = specs
        self._weights, self._pool = weights, pool
        layer = weights.layers[0]
        widest = max(matrix.columns for matrix in (layer.qkv, layer.output, layer.down))
        self._attention = AttentionSteps(specs, weights.query_heads, pool.threads)
        self._hidden = allocate((CPU_CHUNK, layer.qkv.columns))
        self._gated = allocate((CPU_CHUNK, layer.down.columns))
        self._operand = allocate((CPU_CHUNK, widest))
        self._logits = allocate((CPU_CHUNK, weights.lm_head.rows))
        self._scratch = allocate((pool.threads, matmul.scratch_bytes(widest)), np.uint8)

        self._embed = _embedder(weights.embedding.encoding.name)
        self._body = BatchProgram([s for i in range(len(specs)) for s in self._layer_steps(i)])
        self._lm_head = BatchProgram(
            self._linear(self._hidden, weights.lm_head, self._logits, STORE, weights.norm)
        )

    @property
    def page_counts(self) -> NDArray:
        """So far: the pages met, and those whose values were read."""
        return self._attention.page_counts[:, :2].sum(axis=0)

    def forward(
        self,
        tokens: Sequence[int],
        windows: Windows,
        angles: Floats,
        before_attention: Callable[[int, Floats], None] | None = None,
    ) -> None:
        """Run a batch: several sequences' new tokens, end to end.

        `before_attention` is called once a layer's new rows are in the exact buffers, with the
        layer's index and its queries (heads, tokens, dim).
        """
        self._prepare(tokens, windows, angles)
        done = 0
        if before_attention:
            for layer, pause in enumerate(self._body.steps_of(Work.PAGES_DUE)):
                self._pool.run(self._body, range(done, pause))
                queries = self._attention.qkv[: len(tokens), : self._weights.query_heads]
                before_attention(layer, queries.swapaxes(0, 1))
                done = pause
        self._pool.run(self._body, range(done, len(self._body.table)))

    def logits(self, rows: Sequence[int]) -> Floats:
        """(rows, vocabulary) for some tokens of the last batch, in order. Can be asked once."""
        if rows:
            if rows[-1] >= len(rows):
                self._hidden[: len(rows)] = self._hidden[rows]
            threads = self._pool.threads
            tasks = {Work.TOKENS: token_tasks(len(rows), threads), Work.ROWS: 8 * threads}
            self._lm_head.divide(len(rows), tasks)
            self._pool.run(self._lm_head)
        return self._logits[: len(rows), : self._weights.vocabulary].copy()

    def _prepare(self, tokens: Sequence[int], windows: Windows, angles: Floats) -> None:
        tasks = self._attention.prepare(windows, angles)
        in_range = 0 <= min(tokens) <= max(tokens) < self._weights.vocabulary
        if len(tokens) != len(angles) or not in_range:
            raise ValueError(f"Each position needs a token id under {self._weights.vocabulary}.")
        tasks[Work.ROWS] = self._pool.threads * min(len(tokens) // 8 + 1, 6)
        self._body.divide(len(tokens), tasks)
        embedding = self._weights.embedding
        self._embed(embedding.words, embedding.columns, np.array(tokens, np.int64), self._hidden)

    def _layer_steps(self, index: int) -> list[PlannedStep]:
        weights, attention = self._weights.layers[index], self._attention
        return [
            *self._linear(self._hidden, weights.qkv, attention.qkv, STORE, weights.attention_norm),
            *attention.of_layer(index, weights.head_norms),
            *self._linear(attention.out, weights.output, self._hidden, ADD),
            *self._linear(self._hidden, weights.gate_up, self._gated, SWIGLU, weights.mlp_norm),
            *self._linear(self._gated, weights.down, self._hidden, ADD),
        ]

    def _linear(
        self, source: Floats, matrix: Matrix, out: Floats, mode: int, norm: Floats | None = None
    ) -> list[PlannedStep]:
        name, operand = matrix.encoding.name, address(self._operand)
        prepare = matmul.OperandArguments(address(source), operand, matrix.columns, address(norm))
        multiply = matmul.MatmulArguments(
            weights=address(matrix.words),
            bias=address(matrix.bias),
            blocks=len(matrix.words),
            block_bytes=matrix.words.strides[0],
            columns=matrix.columns,
            operand=operand,
            out=address(out),
            out_columns=out[0].size,
            mode=mode,
            scratch=address(self._scratch),
            scratch_stride=self._scratch.strides[0],
        )
        return [
            PlannedStep(Work.TOKENS, matmul.operand_task(name), prepare),
            PlannedStep(Work.ROWS, matmul.matmul_task(name), multiply),
        ]


@cache
def _embedder(name: str) -> Callable[[NDArray, int, NDArray, Floats], None]:
    def embed(words: NDArray, columns: int, tokens: NDArray, out: Floats) -> None:
        for i in range(len(tokens)):
            row = np.int64(out.ctypes.data) + 4 * i * columns
            read_row(name, np.int64(words.ctypes.data), columns, tokens[i], row)

    return compiled(embed, name)
