"""An evicted request goes on as a new one, which Megatron gives no stop words."""

from typing import Any

from npu_adapter.patching import Fix, Original, Patch, Target, around

PATCH = Patch(
    "eviction_stop_words",
    "Keeps a request's stop words when it is evicted.",
    [
        Target(
            "megatron.core.inference.inference_request:DynamicInferenceRequestRecord.checkpoint",
            around(f"{__name__}:keep_stop_words"),
            since="0.16",
            until="0.19",
        )
    ],
    fix=Fix([], "An evicted request generates past its stop words."),
)


def keep_stop_words(original: Original, self: Any, *args: Any, **kwargs: Any) -> None:
    original(self, *args, **kwargs)
    self.requests[-1].stop_word_ids = self.requests[-2].stop_word_ids
