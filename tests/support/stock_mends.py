"""Every change that the tests make to stock Megatron, so that it can be their reference.

Each gets it past a failure on a host without NVIDIA's libraries. Only three touch a number: Mamba
and the delta net get missing kernels from `recurrences`, and CLIP's encoder loses its causal mask.
`checkpoints.OnGpuCluster` imitates Apex's optimizer. Without a GPU, `cuda_on_cpu` is the device.
"""

import copy
import functools
import importlib
import inspect
import sys
from unittest import mock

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


def skip_building_extensions():
    """Megatron runs make, but wheels hold no Makefile. Up to 0.16 it also asks nvcc its version."""
    from megatron.core.datasets import utils

    utils.compile_helpers = lambda: None
    if megatron_release() <= (0, 16):
        from megatron.legacy import fused_kernels

        fused_kernels.load = lambda args: None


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


def mamba_on_local_layers(config, stack):
    """Changes the spec of a hybrid stack, and gives the mixer its kernel and its norm."""
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.ssm import mamba_mixer
    from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear

    from tests.support import recurrences

    mamba_mixer.HAVE_MAMBA_SSM, mamba_mixer.ExtendedRMSNorm = True, recurrences.GroupedNorm
    mamba_mixer.mamba_split_conv1d_scan_combined = recurrences.mamba_convolution_and_scan
    local = functools.partial(get_gpt_layer_local_spec, normalization=config.normalization)
    layer = local().submodules
    mamba, attention = stack.submodules.mamba_layer.submodules, stack.submodules.attention_layer
    mamba.norm = sys.modules[stack.module.__module__].TENorm = layer.input_layernorm
    stack.submodules.final_norm = layer.input_layernorm  # Since 0.21.
    mamba.sharded_state_dict_keys_map = {"norm.": "mixer.in_proj.layer_norm_"}
    mamba.mixer.submodules.in_proj = ColumnParallelLinear
    mamba.mixer.submodules.out_proj = RowParallelLinear
    for name in ("input_layernorm", "self_attention", "sharded_state_dict_keys_map"):
        setattr(attention.submodules, name, getattr(layer, name))
    feed_forward = [(stack.submodules.mlp_layer, layer)]
    if config.num_moe_experts:
        feed_forward.append((stack.submodules.moe_layer, local(config.num_moe_experts).submodules))
    for spec, parts in feed_forward:
        spec.submodules.pre_mlp_layernorm, spec.submodules.mlp = parts.pre_mlp_layernorm, parts.mlp


def let_clip_run(encoder_layer):
    """It cannot build its norm, and up to 0.17 its local spec is causal, unlike the other."""
    from megatron.core.models.multimodal import llava_model
    from megatron.core.transformer.enums import AttnMaskType
    from megatron.core.transformer.torch_norm import WrappedTorchNorm

    clip = llava_model.CLIPViTModel
    llava_model.CLIPViTModel = functools.partial(clip, ln_pre_impl=WrappedTorchNorm)
    encoder_layer.submodules.self_attention.params["attn_mask_type"] = AttnMaskType.no_mask


def import_muon_without_triton():
    """emerging-optimizers defines kernels as it is imported. Muon launches none by default."""
    with mock.patch.dict(sys.modules, {"triton": mock.MagicMock(), "triton.language": mock.Mock()}):
        import emerging_optimizers.triton_kernels as kernels
    sys.modules["emerging_optimizers.triton_kernels"] = kernels
