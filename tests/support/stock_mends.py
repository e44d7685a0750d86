"""Every change that the tests make to stock Megatron, so that it can be their reference.

Each gets it past a failure on a host without NVIDIA's libraries, and none touches a number. On a
host without a GPU, `cuda_on_cpu` also stands in for the device.
"""

import copy
import importlib
import inspect

from tests.support.rank import megatron_release


def skip_empty_quantisation():
    """0.12's distributed optimizer asks TransformerEngine to quantise even an empty list."""
    if megatron_release() == (0, 12):
        from megatron.core import fp8_utils

        quantize = fp8_utils._quantize_param_shard_impl
        fp8_utils._quantize_param_shard_impl = lambda weights, *rest: (
            weights and quantize(weights, *rest)
        )


def let_the_router_run():
    """Without TransformerEngine, the MoE router reads a name that was never bound."""
    from megatron.core.transformer.moe import moe_utils

    vars(moe_utils).setdefault("te_general_gemm", None)


def let_latent_attention_run():
    """MLA takes stand-ins for classes, and attention refuses head sizes that it computes."""
    from megatron.core.transformer import multi_latent_attention
    from megatron.core.transformer.dot_product_attention import DotProductAttention

    multi_latent_attention.HAVE_TE = False
    multi_latent_attention.QuantizedTensor = ()
    stock = DotProductAttention.__init__
    if "k_channels" not in inspect.signature(stock).parameters:

        def __init__(self, *args, k_channels=None, v_channels=None, **kwargs):
            stock(self, *args, **kwargs)

        DotProductAttention.__init__ = __init__


def skip_building_the_dataset_helper():
    """Megatron runs make, and wheels hold the helper built but no Makefile."""
    from megatron.core.datasets import utils

    utils.compile_helpers = lambda: None


def delta_net_on_local_layers(config, attention):
    """The block of a gated delta net and then `attention`. Its torch route lacks FLA's l2norm."""
    from megatron.core.ssm import gated_delta_net as gdn
    from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
    from megatron.core.transformer import ModuleSpec
    from megatron.core.transformer.transformer_block import TransformerBlockSubmodules

    from tests.support import recurrences

    kernels = importlib.import_module(gdn.GatedDeltaNetSubmodules.__module__)
    kernels.HAVE_FLA, kernels.l2norm = True, recurrences.l2norm
    config.deterministic_mode, config.gdn_kernel_backend = True, "torch"
    linear, norm = copy.deepcopy(attention), attention.submodules.input_layernorm
    parts = gdn.GatedDeltaNetSubmodules(ColumnParallelLinear, norm, RowParallelLinear)
    linear.submodules.self_attention = ModuleSpec(gdn.GatedDeltaNet, submodules=parts)
    names = linear.submodules.sharded_state_dict_keys_map
    names["input_layernorm."] = "self_attention.in_proj.layer_norm_"
    return TransformerBlockSubmodules([linear, attention], layer_norm=norm)


def let_experts_add_their_bias(model):
    """A sequential expert adds it in place to a view, which autograd forbids."""
    for name, module in model.named_modules():
        if "local_experts" in name and name.endswith("linear_fc2"):
            module.register_forward_hook(lambda _, inputs, output: (output[0].clone(), output[1]))


def let_multi_token_prediction_run():
    """It asks whether a linear is of a class that only TransformerEngine defines."""
    from megatron.core.transformer import multi_token_prediction

    multi_token_prediction.is_inference_column_parallel_linear = lambda module: False
