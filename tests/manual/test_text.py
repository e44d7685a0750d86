"""The manual's links lead somewhere, and the messages that it quotes are in the source."""

import ast
import re

import pytest

from tests.manual.pages import PAGES, anchor
from tests.support.ranks import ROOT


def read(path):
    return path.read_text(encoding="utf-8")


def prose(page):
    return re.sub(r"(?ms)^```.*?^```", "", read(page))


def anchors(page):
    return set(map(anchor, re.findall(r"(?m)^#+ (.+)$", prose(page))))


def local_links(page):
    text = re.sub(r"`[^`\n]*`", "", prose(page))
    return [link for link in re.findall(r"\]\(([^)\s]+)\)", text) if "://" not in link]


def resolves(page, link):
    name, _, section = link.partition("#")
    target = page.parent / name if name else page
    return target.exists() and (not section or section in anchors(target))


@pytest.fixture(scope="module")
def source_texts():
    """Each string of the product, with a NUL for each field of an f-string."""
    files = [*ROOT.glob("npu_adapter/**/*.py"), *ROOT.glob("patches/**/*.py")]
    texts = []
    for file in [*files, ROOT / "npu_adapter_verl.py"]:
        for node in ast.walk(ast.parse(read(file))):
            if isinstance(node, ast.JoinedStr):
                parts = (p.value if isinstance(p, ast.Constant) else "\0" for p in node.values)
                texts.append("".join(parts))
            elif isinstance(node, ast.Constant) and isinstance(node.value, str):
                texts.append(node.value)
    return texts


def test_links_and_anchors_resolve():
    links = [(page, link) for page in PAGES for link in local_links(page)]
    assert links
    assert [f"{page.name}: {link}" for page, link in links if not resolves(page, link)] == []


def test_the_readme_lists_every_page():
    listed = {link.partition("#")[0] for link in local_links(ROOT / "README.md")}
    assert {f"docs/{page.name}" for page in (ROOT / "docs").glob("*.md")} - listed == set()


def test_the_chinese_readme_has_the_commands_of_the_quickstart():
    commands = re.findall(r"(?ms)^```sh\n.*?^```", read(ROOT / "docs/quickstart.md"))
    assert commands
    assert [block for block in commands if block not in read(ROOT / "README.zh.md")] == []


def test_the_messages_of_the_troubleshooting_page_are_in_the_source(source_texts):
    ours, _, _ = read(ROOT / "docs/troubleshooting.md").partition("## From Megatron and Python")
    quotes = re.findall(r"(?m)^\| `([^`]+)` \|", ours)
    assert len(quotes) == len(re.findall(r"(?m)^\| `", ours)) > 0

    def is_in_source(quote):
        pattern = re.compile(".+".join(map(re.escape, quote.split("..."))), re.DOTALL)
        return any(map(pattern.search, source_texts))

    assert [quote for quote in quotes if not is_in_source(quote)] == []
