"""What git would ignore, by gitignore(5). Like git, it matches bytes, so any file has a meaning."""

import codecs
import os
import re
import string
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

_MEMBER = rb"\[:([^\]]*):\]|(\\.|[^\\])(?:-(\\.|[^\]\\]))?"  # of a set: a class, a byte or a range
_TOKEN = re.compile(rb"\\.|\[[!^]?+(?>%b)(?:(?!\])(?>%b))*+\]|." % (_MEMBER, _MEMBER), re.DOTALL)
_CLASSES = {
    b"alnum": string.ascii_letters + string.digits,
    b"alpha": string.ascii_letters,
    b"blank": " \t",
    b"cntrl": bytes([*range(32), 127]).decode(),
    b"digit": string.digits,
    b"graph": bytes(range(33, 127)).decode(),
    b"lower": string.ascii_lowercase,
    b"print": bytes(range(32, 127)).decode(),
    b"punct": string.punctuation,
    b"space": " \t\n\r",
    b"upper": string.ascii_uppercase,
    b"xdigit": string.hexdigits,
}
_NOTHING = b"(?!)"


class _Rule(NamedTuple):
    depth: int  # how many parts the path of its folder has
    parts: list[re.Pattern[bytes] | None]  # None stands for any number of folders
    only_folders: bool
    negated: bool

    def matches(self, names: list[bytes]) -> bool:
        names, reached = names[self.depth :], [0]  # the counts of names that the parts can match
        for part in self.parts:
            if part:
                reached = [n + 1 for n in reached if n < len(names) and part.fullmatch(names[n])]
            elif reached:
                reached = list(range(reached[0], len(names) + 1))
        return len(names) in reached


@dataclass(frozen=True)
class Ignored:
    """The rules that hold in one folder. Of those that match, the last decides."""

    rules: tuple[_Rule, ...] = ()
    any_case: bool = False

    @classmethod
    def above(cls, folder: Path) -> "Ignored":
        """From the repository's root down to the parent of `folder`, which is absolute."""
        root = next((top for top in [folder, *folder.parents] if (top / ".git").exists()), folder)
        ignored = cls()
        for parent in reversed(folder.parents):
            if parent.is_relative_to(root):
                ignored = ignored.within(parent)
        return ignored

    def within(self, folder: Path) -> "Ignored":
        """These rules and the folder's own. A repository inside another starts afresh."""
        ignored = self
        if (folder / ".git").exists():
            git = _git_folder(folder)
            any_case = re.search(rb"(?im)^\s*ignorecase\s*=\s*true", _content(git / "config"))
            ignored = Ignored((), bool(any_case))._adding(git / "info" / "exclude", folder)
        return ignored._adding(folder / ".gitignore", folder)

    def __contains__(self, path: Path) -> bool:
        """Only the entry itself is judged, and not the folders that lead to it."""
        names, is_folder = list(map(os.fsencode, path.parts)), path.is_dir()
        for rule in reversed(self.rules):
            if (is_folder or not rule.only_folders) and rule.matches(names):
                return not rule.negated
        return False

    def _adding(self, file: Path, folder: Path) -> "Ignored":
        lines = re.split(rb"\r?\n", _content(file).removeprefix(codecs.BOM_UTF8) + b"\n")
        flags = re.DOTALL | (re.IGNORECASE if self.any_case else 0)
        rules = [_rule(line, len(folder.parts), flags) for line in lines if line[:1] not in b"#"]
        return Ignored((*self.rules, *rules), self.any_case)


def _content(file: Path) -> bytes:
    return file.read_bytes() if file.is_file() else b""


def _git_folder(root: Path) -> Path:
    """In a submodule, .git is a file that names it. A worktree's names the shared one in turn."""
    named = _content(root / ".git").removeprefix(b"gitdir:").strip()
    own = root / (os.fsdecode(named) or ".git")
    return own / os.fsdecode(_content(own / "commondir").strip())


def _rule(line: bytes, depth: int, flags: int) -> _Rule:
    tokens = [match[0] for match in _TOKEN.finditer(line.removeprefix(b"!"))]
    while tokens[-1:] == [b" "]:
        tokens.pop()
    if only_folders := tokens[-1:] == [b"/"]:
        tokens.pop()
    globs: list[list[bytes]] = [[]]
    for token in tokens:
        if token in (b"/", b"\\/"):
            globs.append([])
        else:
            globs[-1].append(token)
    if not any(b"/" in token for token in tokens):  # a bare name, at any depth
        parts = [None, _name_pattern(globs[0], flags)]
    else:
        globs = globs[1:] if tokens[0] == b"/" else globs
        parts = [None if g[1:] and set(g) == {b"*"} else _name_pattern(g, flags) for g in globs]
        if not parts[-1]:  # a/** is what lies inside a
            parts.append(_name_pattern([b"*"], flags))
    return _Rule(depth, parts, only_folders, line.startswith(b"!"))


def _name_pattern(tokens: list[bytes], flags: int) -> re.Pattern[bytes]:
    runs = [b""]  # what lies between the stars
    for token in tokens:
        if token == b"*":
            runs.append(b"")
        else:
            runs[-1] += _one_byte(token)
    # A run in the middle takes its first place and keeps it, so many stars cost no backtracking.
    middle = b"".join(b"(?>.*?%b)" % run for run in runs[1:-1])
    return re.compile(runs[0] + middle + (b".*" + runs[-1] if runs[1:] else b""), flags)


def _one_byte(token: bytes) -> bytes:
    if token in (b"[", b"\\"):  # unfinished
        return _NOTHING
    if not token.startswith(b"["):
        return b"." if token == b"?" else re.escape(token[-1:])
    negated, members = token[1] in b"!^", set[int]()
    for member in re.finditer(_MEMBER, token[2 if negated else 1 : -1], re.DOTALL):
        name, low, high = member.groups()
        if low:
            members |= {low[-1], *range(low[-1], (high or low)[-1] + 1)}
        elif name in _CLASSES:
            members |= set(_CLASSES[name].encode())
        else:
            return _NOTHING
    return b"[%b%b]" % (b"^" if negated else b"", re.escape(bytes(sorted(members))))
