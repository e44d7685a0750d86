"""With LRU eviction, the dynamic engine keeps cached prefixes after their requests have ended.
After a load or a refit it goes on serving the old keys and values. From 0.20 it forgets
them, but only when it is suspended and resumed. Here an idle engine compares the weights first.

Retire it when Megatron forgets its prefixes after every change of the weights.
"""

from npu_adapter.patching.patch import Fix, Patch, Target
from npu_adapter.patching.wrap import around

_ENGINES = "megatron.core.inference.engines"

PATCH = Patch(
    "stale_prefixes",
    "Forgets the prefix cache when the weights have changed between requests.",
    [
        *(
            Target(
                f"{_ENGINES}.{owner}.add_request",
                around(f"{__name__}.logic:add_request"),
                parameters=["self", "request_id", ...],
                since=since,
                until=until,
                shared=True,
            )
            for owner, since, until in [
                ("dynamic_engine:DynamicInferenceEngine", "0.17", "0.20"),
                ("dynamic.requests:RequestIntakeMixin", "0.21", None),
            ]
        ),
        Target(
            f"{_ENGINES}.dynamic_engine:DynamicInferenceEngine.resume",
            around(f"{__name__}.logic:resume"),
            parameters=["self"],
            since="0.17",
            until="0.19",
            shared=True,
        ),
    ],
    feature=[f"{__name__}.logic:_fingerprint"],
    fix=Fix([], "After a refit, cached prefixes hold the keys of the old weights."),
)
