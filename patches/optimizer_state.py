"""Without TransformerEngine and Apex, Megatron steps with torch's Adam, and its checkpoint code
does not fit that. A new distributed optimizer cannot even ask for its state. Once loaded, all
parameters share one step counter, which then races ahead. Groups with equal keys get each other's
learning rates, and the offloading optimizer moves all its state to the host.

What is saved stays in Megatron's format. Retire it when Megatron resumes with torch's optimizers.
"""

import functools
from typing import Any

from npu_adapter.patch import Patch, Target
from npu_adapter.resume.glue import around, instead

_BASE = "megatron.core.optimizer.optimizer:"
_DISTRIBUTED = "megatron.core.optimizer.distrib_optimizer:DistributedOptimizer"
_OFFLOADING = "megatron.core.optimizer.cpu_offloading.hybrid_optimizer:HybridDeviceOptimizer"

_LOAD = ["self", "state_dict"]
_SHARD = ["self", "model_sharded_state_dict", "is_loading", ...]
_LOAD_FILE = ["self", "filename", "update_legacy_format"]


def _method(owner: str, name: str, logic: str, parameters: Any) -> Target:
    return Target(f"{owner}.{name}", around(logic), parameters=parameters)


def _scale_on_host(original: Any) -> Any:
    """The scale is pickled as it is, and only a host with NPUs can unpickle an NPU tensor."""

    @functools.wraps(original)
    def state_dict(self: Any) -> dict[str, Any]:
        state = original(self)
        return {**state, "scale": state["scale"].to("cpu", copy=True)}

    return state_dict


PATCH = Patch(
    "optimizer_state",
    "Makes Megatron's optimizers resume exactly with torch's Adam, in every checkpoint format.",
    [
        *(
            _method(_DISTRIBUTED, name, f"distributed.{logic}", parameters)
            for name, logic, parameters in [
                ("state_dict", "state_dict", ["self"]),
                ("sharded_state_dict", "sharded_state_dict", _SHARD),
                ("load_state_dict", "load_state_dict", _LOAD),
                ("_get_main_param_and_optimizer_states", "get_shard", ["self", "model_param"]),
                ("_set_main_param_and_optimizer_states", "set_shard", ["self", "model_param", ...]),
                ("get_parameter_state_dp_zero", "gather_parameter_state", ["self", ...]),
                ("load_parameter_state_from_dp_zero", "scatter_parameter_state", [*_LOAD, ...]),
                ("load_parameter_state", "load_parameter_state", _LOAD_FILE),
            ]
        ),
        *(
            _method(_BASE + owner, name, f"replicated.{name}", parameters)
            for owner in ("FP32Optimizer", "Float16OptimizerWithFloat16Params")
            for name, parameters in [("sharded_state_dict", _SHARD), ("load_state_dict", _LOAD)]
        ),
        *(
            _method(f"{_BASE}ChainedOptimizer", *method)
            for method in [
                ("load_state_dict", "replicated.load_chain", _LOAD),
                ("load_parameter_state", "distributed.load_parameter_state", _LOAD_FILE),
            ]
        ),
        Target(
            f"{_BASE}MegatronOptimizer._filter_and_reorder_param_groups",
            around("replicated.reorder_groups"),
            parameters=["current_groups", "state_dict_groups"],
            since="0.13",
        ),
        *(
            Target(f"{_OFFLOADING}.{name}", instead(f"torch_state.{logic}"), parameters=["self"])
            for name, logic in [
                ("_move_new_state_to_right_device", "place_offloaded_state"),
                ("_update_fp32_params_by_new_state", "adopt_master_weights"),
            ]
        ),
        Target(
            "megatron.core.optimizer.grad_scaler:DynamicGradScaler.state_dict",
            _scale_on_host,
            parameters=["self"],
        ),
    ],
)
