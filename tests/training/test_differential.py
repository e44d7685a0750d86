"""Random models, batches and two-rank layouts, against stock Megatron on one rank.

A draw depends on its seed alone. ``TEST_DRAWS=1000-1499`` runs those seeds in place of the usual
ones, and ``TEST_DRAWS=1234`` repeats one that failed.
"""

import os
import random

import pytest

from tests.support.differential import LAYOUTS, MODELS, Case, faults
from tests.support.releases import installed_version, release_of

QUICK, SLOW = range(24), range(24, 72)
PER_START = 24  # Draws for each start of the ranks.
BATCHES = ["none", "causal", "documents", "left", "right", "scattered", "packed", "padded"]


def draw(seed):
    rng = random.Random(seed)
    release = release_of(installed_version())

    def either(**choices):
        return {name: rng.choice(values) for name, values in choices.items()}

    def switches(*names):
        return {name: rng.random() < 0.5 for name in names}

    model, spec = rng.choice(list(MODELS)), rng.choice(["local", "te"])
    # Megatron wants sequence parallelism beside tensor parallelism for experts.
    unfit = ["tp"] if model == "moe" else ["ep", "sp, whole experts", "sp, ep"]
    layout = rng.choice([name for name in LAYOUTS if name not in unfit])
    batches = rng.choice(BATCHES if release >= (0, 16) else BATCHES[:-2])
    both = switches("qk_layernorm")
    ours = switches(
        "apply_rope_fusion",
        "masked_softmax_fusion",
        "gradient_accumulation_fusion",
        "perform_initialization",
    )
    parts = ["core_attn", "mlp", "layernorm"]
    if model == "mla":
        both |= either(q_lora_rank=[None, 16], rope_type=["rope", "yarn"], v_head_dim=[4, 12])
        both["kv_channels"] = both["v_head_dim"]  # Stock attention knows no other size.
        parts.append("mla_up_proj")
    else:
        both |= either(num_query_groups=[2, 4], kv_channels=[8, 12])
        both |= switches("rotary_interleaved", "add_qkv_bias")
    if model == "moe":
        both |= either(moe_router_topk=[2, 3], moe_shared_expert_intermediate_size=[None, 16])
        ours |= either(moe_token_dispatcher_type=["alltoall", "allgather"])
        ours |= switches("moe_grouped_gemm", "moe_permute_fusion")
        parts.append("moe")
    full = {"recompute_granularity": "full", "recompute_num_layers": 1}
    ours |= rng.choice(
        [
            {},
            {**full, **either(recompute_method=["uniform", "block"])},
            {"recompute_granularity": "selective", "recompute_modules": rng.sample(parts, 2)},
        ]
    )
    micro_batch = 1 if batches in ("packed", "padded") else rng.choice([1, 2])
    window = rng.choice([None, None, 2, 9])
    return Case(model, spec, layout, batches, micro_batch, window, seed, both, ours)


def groups_of_seeds():
    if asked := os.environ.get("TEST_DRAWS"):
        first, _, last = asked.partition("-")
        return [(range(int(first), int(last or first) + 1), ())]
    return [(QUICK, ()), (SLOW, pytest.mark.slow)]


STARTS = [
    pytest.param(seeds[i : i + PER_START], marks=marks, id=f"from seed {seeds[i]}")
    for seeds, marks in groups_of_seeds()
    for i in range(0, len(seeds), PER_START)
]


@pytest.mark.parametrize("seeds", STARTS)
def test_the_loss_and_every_gradient_match_stock(seeds):
    cases = [draw(seed) for seed in seeds]
    reports = [
        "\n".join([f"TEST_DRAWS={case.seed} repeats {case}", *found])
        for case, found in zip(cases, faults(cases), strict=True)
        if found
    ]
    if reports:
        pytest.fail("\n\n".join(reports), pytrace=False)
