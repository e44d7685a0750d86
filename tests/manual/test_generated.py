"""The tables of docs/ that `make docs` generates."""

import shutil
import subprocess
import sys

from tests.support.ranks import ROOT


def pages(*arguments):
    command = [sys.executable, ROOT / "ci/pages.py", *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


def test_the_generated_tables_are_current():
    result = pages("--check")
    assert result.returncode == 0, result.stderr


def test_an_outdated_table_is_named_and_rewritten_and_the_prose_stays(tmp_path):
    docs = shutil.copytree(ROOT / "docs", tmp_path / "docs")
    page = docs / "patches.md"
    right = page.read_text(encoding="utf-8") + "A new paragraph.\n"
    page.write_text(right.replace("| `rope` |", "| `rotary` |"), encoding="utf-8")
    result = pages("--check", "--docs", docs)
    assert result.returncode == 1 and "patches.md" in result.stderr
    assert pages("--docs", docs).returncode == 0
    assert page.read_text(encoding="utf-8") == right
