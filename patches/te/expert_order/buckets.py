"""The ``dp_reshardable`` format: flat buckets, each cut wherever a parameter starts or ends.

The checkpoint's metadata lists those cuts, and they tell the order.
"""

from __future__ import annotations

import dataclasses
import re
from typing import Any

from megatron.core.dist_checkpointing.mapping import (
    LocalNonpersistentObject,
    ShardedTensor,
    ShardedTensorFactory,
)

from npu_adapter.mcore.optimizer import expert_order
from npu_adapter.mcore.optimizer.atomic_load import refuse
from npu_adapter.mcore.optimizer.expert_order import Layout, earlier_layout, live_layout
from npu_adapter.mcore.optimizer.templates import Mark, unmarked
from npu_adapter.mcore.saving import reading
from npu_adapter.patching import Original, bind

_MARK = "expert_order"
_SIZES = "per_bucket_numel_unpadded"


def mark_template(original: Original, self: Any, *args: Any, **kwargs: Any) -> Any:
    template = original(self, *args, **kwargs)
    is_loading = bind(original, (self, *args), kwargs).arguments["is_loading"]
    if is_loading and any(earlier_layout(self, buffer) for buffer in self.buffers):
        template[_MARK] = Mark(self)
    return template


@reading.before_load
def load(template: Any, folder: Any) -> Any:
    template, marked = unmarked(_MARK, template)
    if marked and (saved := reading.saved_entries(folder)) is not None:
        for _, part, optimizer in marked:
            _follow_checkpoint(part, optimizer, saved)
    return template


def _follow_checkpoint(template: dict[Any, Any], optimizer: Any, saved: dict[str, Any]) -> None:
    has_moved = False
    for index, buffer in enumerate(optimizer.buffers):
        (buckets,) = template[index].values()
        key = buckets[0][0]["param"].key
        live, earlier = live_layout(buffer), earlier_layout(optimizer, buffer)
        if earlier is None or not _has_cuts(earlier, key, saved):
            continue
        if _has_cuts(live, key, saved):
            raise refuse(
                "its pieces are so small that they fit both orders of the grouped experts' weights "
                "and biases. If this version saved it, set NPU_ADAPTER_DISABLE=expert_order"
            )
        (ranges,) = optimizer.gbuf_ranges[index].values()
        for pieces, bucket_ranges in zip(buckets, ranges, strict=True):
            _move(pieces, bucket_ranges["param_map"], earlier)
        has_moved = True
    if has_moved:
        # Megatron compares the saved sizes with its own. They have been checked above.
        template[f"saved_{_SIZES}"] = template[_SIZES]
        template[_SIZES] = LocalNonpersistentObject(template[_SIZES].data)
        expert_order.announce()


def _in_bucket(key: str, bucket: int) -> str:
    return re.sub(r"(?<=\.bucket_idx_)\d+", str(bucket), key)


def _has_cuts(layout: Layout, key: str, saved: dict[str, Any]) -> bool:
    buckets = [saved.get(_in_bucket(key, bucket)) for bucket in range(len(layout.sizes))]
    if [bucket and bucket.size[0] for bucket in buckets] != layout.sizes:
        return False
    cuts = [
        {bucket.size[0], *(c.offsets[0] for c in bucket.chunks)} for bucket in buckets if bucket
    ]
    return all(
        {start, start + param.numel()} <= cuts[bucket]
        for param, (bucket, start) in layout.places.items()
    )


def _move(pieces: list[dict[str, Any]], ranges: dict[Any, Any], layout: Layout) -> None:
    """Point this rank's pieces of one bucket at the places that they have in `layout`."""
    pieces[:] = [piece for piece in pieces if not piece["padding"].unwrap()]
    for piece, (param, own) in zip(pieces, ranges.items(), strict=True):
        bucket, start = layout.places[param]
        for name, tensor in piece.items():
            if isinstance(tensor, ShardedTensor):
                moved = dataclasses.replace(
                    tensor,
                    key=_in_bucket(tensor.key, bucket),
                    global_shape=(layout.sizes[bucket],),
                    global_offset=(start + own["param"].start,),
                )
                piece[name] = _already_checked(moved)


def _already_checked(tensor: ShardedTensor) -> ShardedTensorFactory:
    """As a factory it passes spec_checkpoints, which expects a rank's pieces to be adjacent."""
    return ShardedTensorFactory(tensor.key, tensor.data, lambda *_: tensor, lambda loaded: loaded)
