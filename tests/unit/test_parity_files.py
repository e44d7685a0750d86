"""Each patch is compared with something, and says with what."""

import ast
import re

from npu_adapter.patching.catalogue import built_in_patches
from tests.support.ranks import ROOT

FILES = {path.stem.removeprefix("test_"): path for path in ROOT.glob("tests/parity/test_*.py")}


def test_each_patch_has_a_parity_file():
    missing = {patch.name for patch in built_in_patches()} - set(FILES)
    assert not missing, "write tests/parity/test_NAME.py for these patches"


def test_each_parity_file_names_its_reference():
    texts = {name: ast.get_docstring(ast.parse(path.read_text())) for name, path in FILES.items()}
    silent = [n for n, text in texts.items() if not re.search(r"(?m)^Reference: \S", text or "")]
    assert not silent, "give each a line in its docstring that begins with 'Reference: '"
