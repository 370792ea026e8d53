"""Gets a kernel's text from MLX, and respells the little of it that clang reads differently."""

import re
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import mlx.core as mx

HERE = Path(__file__).parent
CLANG = next(filter(None, (shutil.which(f"clang++-{v}") for v in range(19, 30))), None)
_COMMON_FLAGS = [
    f"-I{HERE}",
    "-Wno-unknown-attributes",
    "-Wno-user-defined-literals",
    "-Wno-duplicate-decl-specifier",
    "-flax-vector-conversions=none",
]

THREADGROUP_VARIABLE = re.compile(
    r"(?<=[;{}\n])(?P<space>\s*)threadgroup\s+(?P<type>[\w:<>]+)\s+(?P<name>\w+)"
    r"(?P<shape>(?:\[[^\]]*\])*)\s*;"
)
_VECTOR_CONSTRUCTOR = re.compile(r"\b(float|half|u?int|u?short|uchar)([234])\(")
_BARE_FLOAT = re.compile(
    r"(?<![\w.])((?:\d+\.\d*|\.\d+)(?:[eE][-+]?\d+)?|\d+[eE][-+]?\d+)(?![\w.])"
)


class CompileError(RuntimeError):
    """Apple's compiler would be expected to refuse this. MLX raises a RuntimeError too."""


class Parameter(NamedTuple):
    type: str
    name: str
    attribute: str  # "buffer", or a built-in such as "thread_position_in_grid"


@dataclass(frozen=True)
class Source:
    text: str
    entry: str  # the kernel's name, with its template arguments
    parameters: tuple[Parameter, ...]

    @property
    def buffers(self):
        return [p.name for p in self.parameters if p.attribute == "buffer"]

    def respelled(self, threadgroup_variable):
        """`1.0` is a float in Metal, and `float4(...)` a constructor."""
        text = _VECTOR_CONSTRUCTOR.sub(r"make_vector<\1, \2>(", self.text)
        return THREADGROUP_VARIABLE.sub(threadgroup_variable, _BARE_FLOAT.sub(r"\1f", text))


def generated_source(kernel, inputs, **launch):
    """Exporting a function traces it, which builds the source and needs no Metal."""
    events = []
    mx.export_function(
        events.append, lambda *arrays: kernel(inputs=list(arrays), **launch), *inputs
    )
    name, text = next(e for e in events if e.get("name") == "CustomKernel")["arguments"][:2]
    text, _, instantiation = text.partition("\ntemplate [[host_name(")
    signature = text[text.index(f"void {name}(") :].split(") {\n")[0]
    parameters = re.findall(r"^  (.+) (\w+) \[\[(\w+)", signature, re.MULTILINE)
    entry = instantiation.rsplit(") ", 1)[1].strip(";\n") if instantiation else name
    return Source(text, entry, tuple(Parameter(*p) for p in parameters))


def static_assert(header, condition):
    """Raises CompileError unless `condition` holds of the constants in a kernel's header."""
    text = Source(header, "", ()).respelled(r"\g<0>")
    program = f'#include "metal.h"\nnamespace metal {{\n{text}\nstatic_assert({condition});\n}}'
    clang(program, "-x", "c++", "-std=c++17", "-fsyntax-only")


def clang(program, *flags):
    command = [CLANG, *flags, *_COMMON_FLAGS, "-"]
    result = subprocess.run(command, input=program, text=True, capture_output=True)
    if result.returncode:
        raise CompileError(result.stderr)
    return result.stdout
