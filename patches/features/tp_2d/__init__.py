"""Megatron cuts each weight one way, so a rank's traffic does not fall as the tensor-parallel group
grows. With `config.tp_2d` the layers are cut both ways, over `tp_x` by `tp_y` ranks. Without it
every target here passes straight through.

Retire it when Megatron has 2D tensor parallelism of its own.
"""

from npu_adapter.mcore.options.conditions import given
from npu_adapter.mcore.options.declarations import CheckArguments, CheckConfig, Flag, Refusal
from npu_adapter.patching import Patch, Target, around

_P2P = "megatron.core.pipeline_parallel.p2p_communication"

_SPLIT_ALREADY = "the activations are already split"
_NO_LAYERS = "these layers have no 2D form"
_NO_FSDP = "FSDP cannot describe a weight that is cut both ways"


def _not_in_2d(field: str, why: str, *allowed: object) -> Refusal:
    fix = f"; set it to {' or '.join(map(repr, allowed))}" if allowed else ""
    return Refusal(
        field,
        f"2D tensor parallelism (tp_2d) does not work with it: {why}{fix}",
        allowed=allowed,
        only_if=given("tp_2d"),
    )


PATCH = Patch(
    "tp_2d",
    "Trains a whole GPT with 2D tensor parallelism when config.tp_2d or --tp-2d asks for it.",
    [
        Target(
            "megatron.training.checkpointing:_load_base_checkpoint(load_dir, args, ...)",
            around(f"{__name__}.hooks:load_base_checkpoint"),
        ),
        Target(
            "megatron.core.transformer.attention:"
            "SelfAttention.__init__(self, config, submodules, ...)",
            around(f"{__name__}.hooks:init_attention"),
        ),
        Target(
            "megatron.core.transformer.mlp:MLP.__init__(self, config, submodules, ...)",
            around(f"{__name__}.hooks:init_mlp"),
        ),
        Target(
            "megatron.core.transformer.transformer_block:"
            "TransformerBlock.__init__(self, config, ...)",
            around(f"{__name__}.hooks:init_block"),
        ),
        Target(
            "megatron.core.models.common.embeddings.rotary_pos_embedding:"
            "RotaryEmbedding.get_rotary_seq_len(self, inference_context, transformer, "
            "transformer_input, transformer_config, packed_seq_params, ...)",
            around(f"{__name__}.hooks:get_rotary_seq_len"),
        ),
        Target(
            f"{_P2P}:_communicate"
            "(tensor_send_next, tensor_send_prev, recv_prev, recv_next, tensor_shape, config, ...)",
            around(f"{__name__}.hooks:communicate"),
            until="0.13",
        ),
        Target(
            f"{_P2P}:P2PCommunicator._communicate"
            "(self, tensor_send_next, tensor_send_prev, recv_prev, recv_next, tensor_shape, ...)",
            around(f"{__name__}.hooks:communicate"),
            since="0.14",
        ),
        Target(
            "megatron.core.distributed.finalize_model_grads:finalize_model_grads(model, ...)",
            around(f"{__name__}.hooks:finalize_model_grads"),
        ),
        Target(
            "megatron.core.optimizer:get_megatron_optimizer(config, model_chunks, ...)",
            around(f"{__name__}.hooks:get_optimizer"),
        ),
        Target(
            "megatron.core.transformer.mlp:apply_swiglu_sharded_factory(original_sh_ten, ...)",
            around(f"{__name__}.hooks:apply_swiglu_sharded_factory"),
        ),
    ],
    shared=True,
    options=[
        Flag(
            "--tp-2d",
            action="store_true",
            help="Cut weights both ways, over --tp-x by --tp-y ranks.",
        ),
        Flag(
            "--tp-x", type=int, default=1, help="With --tp-2d: the ranks that split the sequence."
        ),
        Flag(
            "--tp-y",
            type=int,
            default=1,
            help="With --tp-2d: the ranks that split the hidden size.",
        ),
        CheckArguments(f"{__name__}.checks:check_arguments"),
        CheckConfig(f"{__name__}.checks:check_config"),
        _not_in_2d("sequence_parallel", _SPLIT_ALREADY),
        _not_in_2d("distribute_saved_activations", _SPLIT_ALREADY),
        _not_in_2d("num_moe_experts", _NO_LAYERS),
        _not_in_2d("multi_latent_attention", _NO_LAYERS),
        _not_in_2d("mtp_num_layers", _NO_LAYERS),
        _not_in_2d("experimental_attention_variant", _NO_LAYERS),
        _not_in_2d("is_hybrid_model", _NO_LAYERS),
        _not_in_2d("heterogeneous_block_specs", _NO_LAYERS),
        _not_in_2d("enable_mhc_connections", _NO_LAYERS),
        _not_in_2d("wide_residual", _NO_LAYERS),
        _not_in_2d("use_legacy_models", _NO_LAYERS),
        _not_in_2d("expert_model_parallel_size", _NO_LAYERS, 1),
        _not_in_2d("qk_clip", "it rescales whole rows of the QKV weight"),
        _not_in_2d("use_torch_fsdp2", _NO_FSDP),
        _not_in_2d("use_megatron_fsdp", _NO_FSDP),
        _not_in_2d("gtp_weight_remat_size", "the weights are already cut both ways", 1),
        _not_in_2d(
            "softmax_type", "its offsets are saved in 1D's order of heads", "vanilla", "off-by-one"
        ),
        _not_in_2d("optimizer", "it may need whole rows or columns of a weight", "adam", "sgd"),
    ],
    feature=[f"{__name__}.model:finish_block"],
)
