"""Small faults around Megatron's optimizers. The numbers are those of its pull requests.

- ``--override-opt-param-scheduler`` keeps the checkpoint's learning rate, which each parameter
  group holds too. From 0.20 ``pretrain()`` puts that right (#3720), but the scheduler does not.
- ``--load-main-params-from-ckpt`` raises with more than ten local experts (0.14 to 0.16, #3569).
  With expert parallelism it takes the experts' master weights from their rounded weights, or raises
  if there are virtual stages (0.14 to 0.17, #3676).
- The distributed optimizer mixes up the state of a model that has both fp32 and 16-bit parameters,
  when it saves or loads (to 0.19).
- Muon cuts the projection of a gated attention as if it had no gate (0.18, #4728).

Retire it when the scheduler's override reaches the groups, and with Megatron 0.19.
"""

from npu_adapter.patching.patch import Patch, Target
from npu_adapter.patching.wrap import around

_SCHEDULER = "megatron.core.optimizer_param_scheduler:OptimizerParamScheduler"

PATCH = Patch(
    "optimizer_fixes",
    "Lets a resumed job override its learning rate, and loads every expert's master weights.",
    [
        Target(
            f"{_SCHEDULER}.__init__",
            around(f"{__name__}.logic:init_scheduler"),
            parameters=["self", "optimizer", ...],
        ),
        Target(
            f"{_SCHEDULER}.load_state_dict",
            around(f"{__name__}.logic:load_scheduler"),
            parameters=["self", "state_dict"],
        ),
        Target(
            "megatron.core.optimizer.distrib_optimizer:"
            "DistributedOptimizer._build_model_param_to_state_dict_param_map",
            around(f"{__name__}.logic:match_whole_names"),
            parameters=["self", "state_dict"],
            since="0.14",
            until="0.16",
        ),
        Target(
            "megatron.core.optimizer.distrib_optimizer:"
            "DistributedOptimizer._build_optimizer_group_ranges",
            around(f"{__name__}.logic:number_fp32_first"),
            parameters=["cls", "param_groups", "gbuf_ranges"],
            until="0.19",
        ),
        Target(
            "megatron.core.optimizer.optimizer:ChainedOptimizer._split_state_dict",
            around(f"{__name__}.logic:split_state_dict"),
            parameters=["self", "state_dict"],
            since="0.14",
            until="0.17",
        ),
        Target(
            "megatron.core.optimizer.emerging_optimizers:_get_qkv_split_shapes",
            around(f"{__name__}.logic:qkv_widths"),
            parameters=["model_cfg"],
            since="0.18",
            until="0.18",
        ),
    ],
    feature=[f"{__name__}.logic:load_scheduler"],
)
