"""Prints docs/patches.md from the patches' own data. `make docs` writes it."""

import os

os.environ["NPU_ADAPTER"] = "0"

from npu_adapter.patching.catalogue import built_in_patches

INTRODUCTION = """\
# Patches and switches

<!-- Generated from patches/ by `make docs`. -->

`NPU_ADAPTER_DISABLE=name,name` turns patches off, and `NPU_ADAPTER=0` turns off all of them;
[api.md](api.md) has the other variables. `npu-adapter explain NAME` tells why a patch exists and
lists its targets, and [releases.md](releases.md) shows which releases it acts on.

| Patch | Job | On by default | Needs |
|---|---|---|---|"""

print(INTRODUCTION)
for patch in built_in_patches():
    needs = ", ".join(f"`{name}`" for name in patch.needs)
    print(f"| `{patch.name}` | {patch.reason} | {'yes' if patch.default else 'no'} | {needs} |")
