"""An offload can free only the caches that `device_cache` knows."""

import ast
from pathlib import Path

ROOT = Path(__file__).parents[2]
FOLDERS = "npu_adapter/ops", "npu_adapter/parallel", "npu_adapter/mcore", "patches"


def test_no_other_cache_is_keyed_by_a_device():
    sources = {p: p.read_text() for folder in FOLDERS for p in (ROOT / folder).rglob("*.py")}
    caches = {
        f"{path.name}:{node.name}": ast.unparse(decorator)
        for path, source in sources.items()
        if "cache" in source
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.FunctionDef) and "device" in [a.arg for a in node.args.args]
        for decorator in node.decorator_list
        if "cache" in ast.unparse(decorator)
    }
    assert caches
    assert [name for name, kind in caches.items() if not kind.startswith("device_cache(")] == []
