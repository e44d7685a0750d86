"""Requests that share a block and end in one step release it only once, and it stays in use."""

import collections
from typing import Any

from npu_adapter.patching import Fix, Original, Patch, Target, around

_ALLOCATOR = "megatron.core.inference.contexts.kv_block_allocator:KVBlockAllocator"

PATCH = Patch(
    "prefix_cache_leak",
    "Frees the cached prefix of requests that end together.",
    [
        Target(
            f"{_ALLOCATOR}.release_memory_blocks(self, blocks)",
            around(f"{__name__}:release_each_reference"),
            since="0.17",
            until="0.18",
        )
    ],
    fix=Fix(["#6047"], None),
)


def release_each_reference(original: Original, self: Any, blocks: Any) -> None:
    if not self.enable_prefix_caching:
        return original(self, blocks)
    held = collections.Counter(blocks.tolist())
    if len(held) < len(blocks):
        blocks = blocks.new_tensor(list(held))
        self.block_ref_counts[blocks] -= self.block_ref_counts.new_tensor([*held.values()]) - 1
    return original(self, blocks)
