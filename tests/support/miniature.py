"""Writes a few modules to disk as an installed framework, for tests that run without it."""

import sys
import textwrap
from pathlib import Path


def install(folder, distribution, version, sources):
    """`sources` has each module's text by its path. The folder is put first on sys.path."""
    record = f"{distribution.replace('-', '_')}-{version}.dist-info/METADATA"
    for name, text in {**sources, record: f"Name: {distribution}\nVersion: {version}\n"}.items():
        path = Path(folder, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text))
    sys.path.insert(0, str(folder))


def install_for(patch, folder, sources):
    """Install what one patch needs of its framework, and turn its other patches off."""
    import npu_adapter
    from npu_adapter.patching.catalogue import built_in_patches

    frameworks = {other.name: other.framework for other in built_in_patches()}
    own = frameworks.pop(patch)
    for name, framework in frameworks.items():
        if framework and framework.distribution == own.distribution:
            npu_adapter.undo(name)
    install(folder, own.distribution, own.newest, sources)
