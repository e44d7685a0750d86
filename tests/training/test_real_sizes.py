"""Reference: the limits in CANN's pages and source, as the emulator holds them.

Published models take a step at their full widths, on shapes alone. The other tests are too small
to meet a limit.
"""

import sys

import pytest

from benchmarks.guard import MOST_BYTES
from tests.support.kernels import needs_emulator
from tests.support.overlap import share
from tests.support.pretrain import BASE
from tests.support.published_models import MODELS
from tests.support.ranks import RankFailure, on_npu
from tests.support.real_sizes import PRETRAIN_DEFAULTS, Run, step

pytestmark = [needs_emulator, pytest.mark.megatron(since="0.16")]

#: The first has the largest operands.
# The kernel guard's many launches on long sequences are left to the slow runs.
RUNS = [Run(1, 131072, "A2", False), Run(8, 4096, "A3")]
MORE_RUNS = [
    Run(2, 32768, "A5", False),
    Run(1, 4096, "A5"),
    Run(2, 4096, "A2"),
    Run(8, 131072, "A5"),
]

_WHY = "torch_npu has no kernel that trains it"
WITHOUT_KERNEL = {
    "Qwen3-Next-80B-A3B": {("chunk_gated_delta_rule", _WHY)},
    "Nemotron-H-8B": {("mamba_chunk_scan_combined", _WHY)},
}


def check(name, run, take_step=step, **changes):
    model = MODELS[name]
    (found,) = on_npu(take_step, model, run, changes, init=False, deterministic=False)
    assert not found.ai_cpu, f"on the AI CPU: {dict(found.ai_cpu)}"
    assert found.fallbacks == WITHOUT_KERNEL.get(name, set()), f"in plain torch: {found.fallbacks}"
    assert bool(found.launches["convolution_backward"]) == (name in WITHOUT_KERNEL)
    if name == "gpt-oss-120b":
        assert found.launches["npu_swiglu_backward"]
    assert found.launches["npu_fusion_attention_grad"] and found.launches["npu_grouped_matmul_add_"]
    has_experts = "num_moe_experts" in model.config
    assert bool(found.launches["npu_moe_token_unpermute_grad"]) == has_experts
    is_whole_on_a2_or_a3 = run.tp == 1 and run.chip != "A5"
    assert bool(found.launches["npu_fused_cross_entropy_loss_with_max_sum"]) == is_whole_on_a2_or_a3
    assert bool(found.guard.checks) == run.is_guarded and found.guard.bytes <= MOST_BYTES
    # The checks do not grow with the depth. This step has one layer of 24 or more.
    assert found.guard.seconds <= found.guard.other_seconds / 4
    # Routes that lost their values would leave the experts without tokens.
    tokens = run.tokens // run.tp // changes.get("context_parallel_size", 1)
    pieces = 2 if changes.get("moe_alltoall_overlap_comm") else 1
    assert found.expert_rows >= tokens * model.config.get("moe_router_topk", 0) // pieces
    assert pieces == 1 or share(found.usage, "all_to_all") >= 0.5


@pytest.mark.parametrize(
    "run", [*RUNS, *(pytest.param(run, marks=pytest.mark.slow) for run in MORE_RUNS)], ids=str
)
@pytest.mark.parametrize("name", MODELS)
def test_a_step_stays_on_the_kernels_and_within_their_limits(name, run):
    check(name, run)


RING = {"context_parallel_size": 4, "cp_comm_type": "p2p"}
IN_PIECES = {"moe_alltoall_overlap_comm": True}
OPTIONS = {
    "ring": ("DeepSeek-V2-Lite", Run(2, 131072, "A2"), RING),
    "ring of two": ("Qwen3-8B", Run(2, 131072, "A3"), RING | {"context_parallel_size": 2}),
    "packed ring": ("Qwen3-8B", Run(2, 32768, "A5"), RING),
    "all-to-all": ("Llama-3.1-8B", Run(2, 131072, "A3"), RING | {"cp_comm_type": "a2a"}),
    "overlap": ("Llama-3.1-405B", Run(8, 131072, "A3"), {"tp_comm_overlap": True}),
    "capacity": ("Mixtral-8x7B", Run(2, 32768, "A2"), {"moe_expert_capacity_factor": 1.25}),
    "pieces": ("DeepSeek-V3", Run(8, 131072, "A2"), IN_PIECES),
    "split pieces": ("DeepSeek-V2-Lite", Run(2, 32768, "A3"), IN_PIECES),
    "pieces with biases": ("gpt-oss-120b", Run(8, 4096, "A5"), IN_PIECES),
}


@pytest.mark.slow
@pytest.mark.parametrize("option", OPTIONS)
def test_so_does_one_with_other_options(option):
    name, run, changes = OPTIONS[option]
    check(name, run, **changes)


def with_the_head_in_one_piece(*call):
    from npu_adapter.ops import grad_accumulation

    grad_accumulation._WIDEST = 2**20
    return step(*call)


def with_megatrons_embedding(*call):
    import npu_adapter

    npu_adapter.undo("embedding")
    return step(*call)


def test_each_kind_of_fault_is_found():
    name = "Llama-3.1-8B"
    with pytest.raises(RankFailure, match=r"npu_grouped_matmul_add_ on an A2: .* 65536"):
        check(name, Run(1, 8192, "A2"), with_the_head_in_one_piece)
    with pytest.raises(AssertionError, match=r"on the AI CPU: \{'_index_put_impl_'"):
        check(name, Run(2, 8192, "A2"), with_megatrons_embedding)
    with pytest.raises(AssertionError, match=r"in plain torch: .*npu_fusion_attention"):
        check(name, Run(8, 8192, "A2"), kv_channels=832)


def fusions_of_pretrain():
    from megatron.training import arguments

    sys.argv[1:] = f"{BASE} --bf16 --position-embedding-type rope".split()
    args = arguments.validate_args(arguments.parse_args())
    config = vars(arguments.core_transformer_config_from_args(args))
    fusions = [name for name in config if name.endswith("_fusion") and config[name]]
    return {name: config[name] for name in {*fusions, *PRETRAIN_DEFAULTS}}


def test_the_defaults_are_those_of_pretrain():
    assert on_npu(fusions_of_pretrain, init=False, training=True) == [PRETRAIN_DEFAULTS]
