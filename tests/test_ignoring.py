"""An attached folder holds what git itself would not ignore."""

import os
import random
import re
import subprocess

import pytest

from anvil_mlx import AnvilError
from anvil_mlx.chat.attachments import attach

NAMES = ["a", "b", "z", "A", "ab", "a.log", "a b", "b ", "é", "1", "[a]", "!a", "#a", "*", "-", "]"]
FOLDERS = ["", "src/", "src/d/", "src/d/d/", "src/build/", "src/build/d/"]
PIECES = [*NAMES, "d", "src", "build", "*", "*", "**", "**/", "/**", "/", "/", "?", "\\", "\\ "]
PIECES += ["[", "[a-z]", "[z-a]", "[!a]", "[]]", "[a-]", "[[:digit:]]", "[[:no:]]", "[\\]]", " "]


def git(folder, *arguments):
    env = {"PATH": os.environ["PATH"], "GIT_CONFIG_NOSYSTEM": "1"}
    command = ["git", "-c", "user.name=a", "-c", "user.email=a@b.c", *arguments]
    return subprocess.run(command, cwd=folder, env=env, capture_output=True, check=True).stdout


def agree(folder):
    listed = git(folder, "ls-files", "-z", "--others", "--exclude-standard").decode().split("\0")
    try:
        attached = re.findall(r'<file name="[^/]*/(.*)">', attach(folder).text)
    except AnvilError:
        attached = []
    assert set(attached) == {name for name in listed if name and ".git" not in name}
    return set(attached)


def fill(root):
    for folder in FOLDERS:
        (root / folder).mkdir(exist_ok=True)
        for name in NAMES:
            (root / folder / name).write_text("x")
    return root


@pytest.fixture
def repo(tmp_path):
    git(tmp_path, "init", "--template=", "repo")
    (tmp_path / "repo/.git/info").mkdir()
    return fill(tmp_path / "repo")


@pytest.mark.parametrize(
    "rules",
    [
        b"build\\\n!\n[z-a]\n/\n*.log",
        b"\xef\xbb\xbf*.log\r\nbuild/\r\n",
        b"# caf\xe9\n\xff\n*.log\n",
        b"*.log\n!d\n!build/\n",
        b"*\n!*/\n!a",
        b"src/**\n!src/a\n!src/d/a",
        b"*a" * 40 + b"*c\n" + b"**/" * 40 + b"c\n*.log",
    ],
)
def test_the_roots_rules_hold_in_a_folder_below(repo, rules):
    (repo / ".gitignore").write_bytes(rules)
    (repo / "src" / ("a" * 200)).write_text("x")
    assert agree(repo / "src") & {"a", "a.log"} == {"a"}


def test_random_rules_at_every_level(repo):
    chance = random.Random(0)
    for _ in range(40):
        for file in ".git/info/exclude", ".gitignore", "src/.gitignore", "src/d/.gitignore":
            lines = [chance.choices(PIECES, k=chance.randint(1, 3)) for _ in range(5)]
            text = "\n".join(chance.choice(["", "", "!"]) + "".join(line) for line in lines)
            # Some versions of git take a**/b for a/**/b too, against their manual.
            (repo / file).write_text(re.sub(r"(?<=[^/*\n])\*\*+", "*", text))
        agree(repo)


def test_a_worktree_shares_its_repositorys_exclusions_and_case_rule(repo, tmp_path):
    git(repo, "commit", "--allow-empty", "-m", "first")
    git(repo, "config", "core.ignorecase", "true")
    git(repo, "worktree", "add", tmp_path / "other")
    (repo / ".git/info/exclude").write_text("*.LOG")
    (tmp_path / ".gitignore").write_text("a")  # outside the repository
    assert agree(fill(tmp_path / "other") / "src") & {"a", "a.log"} == {"a"}


def test_an_ignored_folder_is_attached_when_it_is_named(repo):
    (repo / ".gitignore").write_text("build/\n*.log")
    text = attach(repo / "src/build").text
    assert '"build/a"' in text and "a.log" not in text
