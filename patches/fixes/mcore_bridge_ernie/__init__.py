"""ERNIE 4.5 chooses its experts without the router's bias, and is exported without it."""

from npu_adapter.patching import Fix, Framework, Patch, Target, around

_BRIDGE = "mcore_bridge.bridge.gpt_bridge:GPTBridge"
_ROUTER = "mcore_bridge.model.modules.topk_router:TopKRouter"

PATCH = Patch(
    "mcore_bridge_ernie",
    "Routes ERNIE 4.5 with its bias, and exports that.",
    [
        Target(
            f"{_ROUTER}.__init__(self, config, ...)",
            around(f"{__name__}.logic:router_with_ernies_bias"),
        ),
        Target(
            f"{_ROUTER}.routing(self, logits, ...)",
            around(f"{__name__}.logic:route_with_ernies_bias"),
        ),
        Target(
            f"{_BRIDGE}._set_router(self, mg_mlp, hf_state_dict, to_mcore, kwargs)",
            around(f"{__name__}.logic:convert_ernies_bias"),
        ),
    ],
    framework=Framework("mcore_bridge", "mcore-bridge", oldest="1.6", newest="1.6"),
    fix=Fix([], "ERNIE 4.5 routes and is exported without its bias."),
)
