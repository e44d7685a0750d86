"""Every change that the tests make to stock Megatron, so that it can be their reference.

Each gets it past a failure on a host without NVIDIA's libraries, and none touches a number. On a
host without a GPU, `cuda_on_cpu` also stands in for the device.
"""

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
