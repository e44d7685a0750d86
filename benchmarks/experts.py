"""Counts the kernel launches of one MoE layer, forward and backward, as its experts multiply.

The counts come from the emulator. They carry over to a card; no time is measured.
"""

import os
import sys
import warnings
from typing import Any

EXPERTS = (4, 16, 64)
MATMULS = ("mm", "addmm", "bmm", "matmul", "npu_grouped_matmul")


def launches(experts: int, grouped: bool) -> tuple[int, int]:
    """Return the launches of matmuls, the router's included, and of all kernels."""
    import torch
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_with_transformer_engine_spec
    from megatron.core.transformer import TransformerConfig, TransformerLayer

    from npu_adapter import emulator

    config = TransformerConfig(
        num_layers=1,
        hidden_size=64,
        num_attention_heads=4,
        gated_linear_unit=True,
        activation_func=torch.nn.functional.silu,
        add_bias_linear=False,
        bf16=True,
        params_dtype=torch.bfloat16,
        num_moe_experts=experts,
        moe_ffn_hidden_size=32,
        moe_router_topk=2,
        moe_token_dispatcher_type="alltoall",
        moe_grouped_gemm=grouped,
    )
    spec = get_gpt_layer_with_transformer_engine_spec(num_experts=experts, moe_grouped_gemm=grouped)
    layer: Any = TransformerLayer(config, spec.submodules).mlp.to("npu")
    x = torch.randn(512, 4, 64, dtype=torch.bfloat16, device="npu", requires_grad=True)
    emulator.reset_usage()
    layer(x)[0].backward(x.detach())
    counts = emulator.usage().launches
    return sum(counts[name] for name in MATMULS), counts.total()


def main() -> int:
    os.environ.update(NPU_ADAPTER_EMULATE="1", GLOO_SOCKET_IFNAME="lo")
    os.environ["NPU_ADAPTER_DISABLE"] = "kernel_guard"  # A first pass stands for the later ones.
    import npu_adapter  # isort: skip

    warnings.simplefilter("ignore")
    import torch.distributed as dist
    from megatron.core import parallel_state, tensor_parallel

    dist.init_process_group("hccl", store=dist.HashStore(), rank=0, world_size=1)
    parallel_state.initialize_model_parallel()
    tensor_parallel.model_parallel_cuda_manual_seed(0)

    on = [launches(experts, grouped=True) for experts in EXPERTS]
    stock = npu_adapter.original("megatron.core.transformer.moe.moe_utils:permute")
    dispatcher = sys.modules["megatron.core.transformer.moe.token_dispatcher"]
    vars(dispatcher)["permute"] = stock  # It imported the patched function by name.
    off = [launches(experts, grouped=False) for experts in EXPERTS]

    print("Launches of one MoE layer in bf16, 2048 tokens, top-2 (emulated device)\n")
    print(f"{'experts':>7}{'matmuls: off':>15}{'on':>5}{'all kernels: off':>19}{'on':>5}")
    for experts, (matmuls_off, all_off), (matmuls_on, all_on) in zip(EXPERTS, off, on, strict=True):
        print(f"{experts:7}{matmuls_off:15}{matmuls_on:5}{all_off:19}{all_on:5}")
    constant = len({matmuls for matmuls, _ in on}) == 1
    print(f"\nTarget, a constant number of matmuls: {'met' if constant else 'MISSED'}")
    return int(not constant)


if __name__ == "__main__":
    sys.exit(main())
