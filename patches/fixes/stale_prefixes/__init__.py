"""With LRU eviction, the dynamic engine keeps cached prefixes after their requests have ended.
After a load or a refit it goes on serving the old keys and values. From 0.20 it forgets
them, but only when it is suspended and resumed. Here an idle engine compares the weights first.

Retire it when Megatron forgets its prefixes after every change of the weights.
"""

from npu_adapter.patching import Fix, Patch, Target, around

PATCH = Patch(
    "stale_prefixes",
    "Forgets the prefix cache when the weights have changed between requests.",
    [
        Target("<add_request>(self, request_id, ...)", around(f"{__name__}.logic:add_request")),
        Target(
            "<DynamicInferenceEngine>.resume(self)",
            around(f"{__name__}.logic:resume"),
            until="0.19",
        ),
    ],
    since="0.17",
    shared=True,
    feature=[f"{__name__}.logic:_fingerprint"],
    fix=Fix([], "After a refit, cached prefixes hold the keys of the old weights."),
)
