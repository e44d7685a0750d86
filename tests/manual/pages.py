"""Reads the manual's code blocks, so that a test runs the very text that a user copies."""

import re
import shlex
from collections import Counter
from typing import NamedTuple

from tests.support.ranks import ROOT

PAGES = sorted([*ROOT.glob("*.md"), *(ROOT / "docs").glob("*.md")])
_HEADING_OR_BLOCK = re.compile(r"(?ms)^#+ ([^\n]+)$|^ *```(\w*)\n(.*?)^ *```")
_ASSIGNMENT = re.compile(r"(\w+)=(.*)", re.DOTALL)


class Block(NamedTuple):
    #: "page.md#anchor", with ":2" for the section's second block of that language.
    place: str
    language: str
    text: str


class Command(NamedTuple):
    words: list[str]
    env: dict[str, str]


def anchor(heading):
    return re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")


def blocks(page):
    place, seen = page.name, Counter()
    for heading, language, text in _HEADING_OR_BLOCK.findall(page.read_text(encoding="utf-8")):
        if heading:
            place = f"{page.name}#{anchor(heading)}"
            continue
        seen[place, language] += 1
        number = seen[place, language]
        yield Block(place if number == 1 else f"{place}:{number}", language, text)


def shell_blocks(page, **variables):
    """Each block's commands. Variables and exports last to the end of the page, as in a shell."""
    values, exported = {name: value.split() for name, value in variables.items()}, {}
    for block in blocks(page):
        if block.language == "sh":
            yield block.place, list(_commands(block.text, values, exported))


def _commands(text, values, exported):
    text = re.sub(r"(?s)=\((.*?)\)", lambda m: "=" + shlex.quote(" ".join(m[1].split())), text)
    for line in re.split(r"\n|&&", text.replace("\\\n", " ")):
        words, env = _expanded(shlex.split(line, comments=True), values), {}
        is_export = words[:1] == ["export"]
        words = words[is_export:]
        while words and (assignment := _ASSIGNMENT.fullmatch(words[0])):
            env[assignment[1]] = assignment[2]
            words.pop(0)
        if words:
            yield Command(words, {**exported, **env})
        elif is_export:
            exported.update(env)
        else:
            values.update({name: _expanded(shlex.split(v), values) for name, v in env.items()})


def _expanded(words, values):
    names = (re.fullmatch(r"\$(\w+)|\$\{(\w+)\[@]}", word) for word in words)
    parts = (values[n[1] or n[2]] if n else [word] for word, n in zip(words, names, strict=True))
    return [word for part in parts for word in part]
