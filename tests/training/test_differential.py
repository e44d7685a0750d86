"""Random models, batches, optimizers and two-rank layouts, against stock Megatron on one rank.

A draw depends on its seed and the release alone. ``TEST_DRAWS=1000-1499`` runs those seeds in place
of the usual ones, and ``TEST_DRAWS=1234,1240`` repeats some that failed. Seeds from 100000 draw
hybrid models: mostly with Mamba-2, whose reference is the recurrence, token by token.
"""

import itertools
import os
import random
from dataclasses import replace

import pytest
import torch

from tests.support.differential import LAYOUTS, Case, faults
from tests.support.hybrids import MAMBA
from tests.support.random_batches import PACKS
from tests.support.releases import installed_version, layer_specs, release_of

HYBRIDS = 100_000
QUICK = [*range(12), HYBRIDS]
SLOW = [*range(12, 36), *(HYBRIDS + n for n in (2, 5, 10, 12, 30, 31))]
LONG = [seed for seed in range(HYBRIDS, HYBRIDS + 56) if seed not in (*QUICK, *SLOW)]
PER_START = 24  # Draws for each start of the ranks.
MASKS = ["none", "causal", "documents", "left", "right", "scattered"]
FOR_EXPERTS = ["ep", "etp", "sp, whole experts", "sp, ep"]
SPLIT_SEQUENCES = ["ulysses", "ring"]
OVERLAP = "moe_alltoall_overlap_comm"
OFFLOADED = ["attn_norm", "qkv_linear", "core_attn", "attn_proj", "mlp_norm"]


class Dice(random.Random):
    def chance(self, probability):
        return self.random() < probability

    def either(self, **choices):
        return {name: self.choice(values) for name, values in choices.items()}

    def switches(self, *names):
        return {name: self.chance(0.5) for name in names}


def draw(seed):
    dice, release = Dice(seed), release_of(installed_version())
    case = {"seed": seed, "both": {}, "ours": {}, "deterministic": dice.chance(0.25)}
    parts = _layout, _model, _experts, _losses, _memory, _optimizer, _user, _activation, _overlap
    for part in (*parts, _mamba):
        part(case, dice, release)
    return Case(**case)


def _layout(case, dice, release):
    models = ["gpt", "llama", "llama", "mla", "moe", "moe", "moe", "moe"]
    is_hybrid = case["seed"] >= HYBRIDS and release >= (0, 13)
    if is_hybrid:  # These give Mamba's neighbours.
        models = ["gpt", "llama", "llama"] + ["moe", "moe"] * (release >= (0, 16))
    model = dice.choice(models + ["delta net"] * (release >= ((0, 18) if is_hybrid else (0, 16))))
    # Megatron wants sequence parallelism beside tensor parallelism for experts.
    unfit = ["tp"] if model == "moe" else FOR_EXPERTS
    batches = [*MASKS, *PACKS, "padded", "tail"]
    spec = dice.choice([*layer_specs(), layer_specs()[-1]])
    if model == "delta net":  # It takes no mask, and has no local spec.
        unfit, batches, spec = unfit + SPLIT_SEQUENCES, ["none", "right", *PACKS], "te"
        if is_hybrid:
            unfit = [name for name in LAYOUTS if name not in SPLIT_SEQUENCES]
    elif is_hybrid:  # Its state would carry on what attention makes of left padding.
        batches = [kind for kind in MASKS if kind != "left"] + [*PACKS] * 2 * (release >= (0, 16))
        case["pattern"], spec = "M", "te"
    layout = dice.choice([name for name in LAYOUTS if name not in unfit])
    kind = dice.choice(MASKS if model == "mla" and release < (0, 13) else batches)
    if kind == "tail" and (
        layout in SPLIT_SEQUENCES or (model == "delta net" and release > (0, 17))
    ):
        kind = "padded"  # There the tail must count into the last document.
    case |= {"model": model, "spec": spec, "layout": layout, "batches": kind}
    case["micro_batch"] = 1 if kind in PACKS else dice.choice([1, 2, 2])
    case["window"] = dice.choice([None, None, 2, 9])
    case["dtype"] = torch.bfloat16 if dice.chance(0.25) else torch.float32


def _model(case, dice, release):
    both, ours = case["both"], case["ours"]
    case["tied"] = dice.chance(0.5)
    both |= dice.switches("qk_layernorm", "add_bias_linear")
    ours |= dice.switches("apply_rope_fusion", "masked_softmax_fusion", "perform_initialization")
    ours["gradient_accumulation_fusion"] = dice.chance(0.7)
    if case["model"] == "mla":
        both |= dice.either(q_lora_rank=[None, 16], rope_type=["rope", "yarn"], v_head_dim=[4, 12])
        both["kv_channels"] = both["v_head_dim"]  # Stock attention knows no other size.
        if release >= (0, 19) and not both["q_lora_rank"]:
            both["qk_layernorm"] = False  # Stock refuses a query norm that it would not use.
        return
    both |= dice.either(num_query_groups=[2, 4], kv_channels=[8, 12])
    both |= dice.switches("rotary_interleaved", "add_qkv_bias")
    if release >= (0, 15) and dice.chance(0.3):
        both["softmax_type"] = "learnable"
    if case["model"] != "gpt" and dice.chance(0.35):
        both |= {"mrope_section": [both["kv_channels"] // 2 - 3, 1, 2], "rotary_interleaved": False}


def _experts(case, dice, release):
    both, ours = case["both"], case["ours"]
    if case["model"] != "moe":
        return
    both |= dice.either(moe_router_topk=[2, 3], moe_shared_expert_intermediate_size=[None, 16])
    if case["dtype"] == torch.bfloat16:
        both["moe_router_topk"] = 4  # Otherwise rounding picks other experts.
    ours |= dice.either(moe_token_dispatcher_type=["alltoall", "alltoall", "allgather"])
    ours |= dice.switches("moe_grouped_gemm", "moe_permute_fusion")
    # Megatron has no biases in experts that are split, nor in the local spec's grouped ones.
    is_grouped_locally = ours["moe_grouped_gemm"] and case["spec"] == "local"
    if case["layout"] in ("sp", "etp") or is_grouped_locally or release < (0, 15):
        both["add_bias_linear"] = False
    if both["add_bias_linear"]:  # Nor in shared ones.
        both["moe_shared_expert_intermediate_size"] = None


def _losses(case, dice, release):
    both = case["both"]
    both["calculate_per_token_loss"] = dice.chance(0.4)
    # The first token after left padding would be predicted from a state that means nothing.
    is_refused = case["model"] == "gpt" and case["layout"] == "pp"  # Learned positions.
    since = (0, 16) if case["batches"] in PACKS else (0, 14)
    if release >= since and case["batches"] != "left" and dice.chance(0.4) and not is_refused:
        both |= {"mtp_num_layers": dice.choice([1, 1, 2]), "mtp_loss_scaling_factor": 1.0}
    # The router's loss counts padding too.
    if case["model"] == "moe" and case["batches"] in ("none", "causal", "documents", "scattered"):
        kinds = ["aux_loss", "seq_aux_loss"]
        if both["calculate_per_token_loss"] and case["micro_batch"] > 1 and release < (0, 19):
            kinds.pop()  # Stock Megatron divides it by the size of the micro-batch.
        both |= {"moe_router_load_balancing_type": dice.choice(kinds), "moe_aux_loss_coeff": 0.5}


def _memory(case, dice, release):
    ours, model = case["ours"], case["model"]
    parts = [
        "core_attn",
        "mlp",
        "layernorm",
        *{"mla": ["mla_up_proj"], "moe": ["moe"]}.get(model, []),
    ]
    kind = dice.choice([None, "full", "selective", "activations", "activations", "offload"])
    if kind == "full":
        ours |= {"recompute_granularity": kind, "recompute_num_layers": 1}
        methods = ["uniform"] if case["both"].get("mtp_num_layers") else ["uniform", "block"]
        ours["recompute_method"] = dice.choice(methods)
    elif kind == "selective":
        ours |= {"recompute_granularity": kind, "recompute_modules": dice.sample(parts, 2)}
    elif kind == "activations":
        ours |= {"recompute_activation_function": True, **dice.switches("recompute_norm")}
    elif kind == "offload" and release >= (0, 16):
        ours |= {"fine_grained_activation_offloading": True, "min_offloaded_tensor_size": 64}
        ours["offload_modules"] = OFFLOADED + ["expert_fc1", "moe_act"] * (model == "moe")
        if release >= (0, 21) and model == "gpt":  # Stock refuses views of one QKV tensor.
            ours["offload_modules"] = ["attn_norm", "qkv_linear", "mlp_norm"]


def _optimizer(case, dice, release):
    wrappers = ["ddp"] * 4 + ["distributed optimizer"] * 3
    if release >= (0, 16) and case["layout"] in ("dp", "ep", *SPLIT_SEQUENCES):
        wrappers += ["megatron fsdp"] * 3 + ["torch fsdp"] * 2 * (case["model"] != "moe")
    wrapper = case["wrapper"] = dice.choice(wrappers)
    if wrapper == "megatron fsdp":
        strategies = ["optim", "optim_grads", "optim_grads_params", "optim_grads_params"]
        case["ddp"] = dice.either(data_parallel_sharding_strategy=strategies)
    elif wrapper == "torch fsdp":  # Megatron's arguments refuse these beside it.
        case["tied"] = case["ours"]["gradient_accumulation_fusion"] = False
    else:
        case["ddp"] = dice.switches("overlap_grad_reduce")
        case["load"] = dice.choice([None, "into new parameters", "after the optimizer"])
    if wrapper == "distributed optimizer":
        precise = {"use_precision_aware_optimizer": True}
        host = {"optimizer_cpu_offload": True, "use_torch_optimizer_for_cpu_offload": True}
        host |= dice.either(optimizer_offload_fraction=[0.5, 1.0])
        case["optimizer"] = dice.choice([{}, precise, precise | host, precise | host])
        case["ours"]["swap_optimizer"] = len(case["optimizer"]) < 2 and dice.chance(0.5)


def _user(case, dice, release):
    ours = case["ours"]
    case["frozen"] = dice.choice([None, None, None, "matrices", "some"])
    hooks = ["outputs"] + ["experts"] * (case["model"] == "moe")
    if case["wrapper"] != "torch fsdp":  # It replaces the parameters.
        hooks.append("gradients")
    if "recompute_granularity" not in ours:  # There the first pass has no graph.
        hooks.append("penalty")
    case["hooks"] = tuple(hook for hook in hooks if dice.chance(0.6 if hook == "experts" else 0.4))


def _activation(case, dice, release):
    """gpt-oss's."""
    both = case["both"]
    if case["model"] != "moe" or release < (0, 15) or dice.chance(0.5):
        return
    is_grouped_locally = case["spec"] == "local" and case["ours"]["moe_grouped_gemm"]
    if is_grouped_locally and release <= (0, 16) and case["dtype"] != torch.float32:
        return  # Megatron's GroupedMLP refuses it.
    both |= {"activation_func": "quick_gelu", "glu_linear_offset": 1.0}
    if case["dtype"] == torch.float32:  # Otherwise rounding clamps other numbers.
        both["activation_func_clamp_value"] = 0.5
    if not both["moe_shared_expert_intermediate_size"]:  # Megatron fuses it only in routed experts.
        case["ours"] |= dice.switches("bias_activation_fusion")


def _overlap(case, dice, release):
    is_sent = case["ours"].get("moe_token_dispatcher_type") == "alltoall"
    if is_sent and case["layout"] in ("ep", "sp, ep") and release >= (0, 14):
        case["ours"][OVERLAP] = dice.chance(0.7)


def _mamba(case, dice, release):
    both, ours = case["both"], case["ours"]
    if "pattern" not in case:
        return
    # Each half is a stage of the pipeline.
    stages = [dice.choice("M*-"), "E" if case["model"] == "moe" else dice.choice("*-")]
    dice.shuffle(stages)
    case["pattern"] = "".join("".join(dice.sample(f"M{other}", 2)) for other in stages)
    both |= MAMBA | dice.either(mamba_state_dim=[4, 8], mamba_head_dim=[8, 16])
    is_split = "tensor_model_parallel_size" in LAYOUTS[case["layout"]]
    both |= {"num_layers": 4, "mamba_num_groups": dice.choice([2, 4] if is_split else [1, 1, 2, 4])}
    # Megatron's hybrid spec has none of these.
    both |= {"qk_layernorm": False, "mrope_section": None, "mtp_num_layers": None}
    ours["use_mamba_mem_eff_path"] = case["batches"] in PACKS or dice.chance(0.7)


def groups_of_seeds():
    if asked := os.environ.get("TEST_DRAWS"):
        bounds = [[int(end) for end in part.split("-")] for part in asked.split(",")]
        return [([seed for ends in bounds for seed in range(ends[0], ends[-1] + 1)], ())]
    return [(QUICK, ()), (SLOW, pytest.mark.slow), (LONG, [pytest.mark.slow, pytest.mark.long])]


STARTS = [
    pytest.param(seeds[i : i + PER_START], marks=marks, id=f"from seed {seeds[i]}")
    for seeds, marks in groups_of_seeds()
    for i in range(0, len(seeds), PER_START)
]


@pytest.mark.parametrize("seeds", STARTS)
def test_losses_gradients_and_updates_match_stock(seeds):
    cases = [draw(seed) for seed in seeds]
    reports = [
        "\n".join([f"TEST_DRAWS={case.seed} repeats {case}", *found])
        for case, found in zip(cases, faults(cases), strict=True)
        if found
    ]
    if reports:
        pytest.fail("\n\n".join(reports), pytrace=False)


@pytest.mark.slow
@pytest.mark.megatron(since="0.14")
def test_tokens_that_travel_in_pieces_match_stock():
    """Few draws have the flag and no hook on the experts, with which the pieces are joined."""
    seeds = (seed for seed in itertools.count() if draw(seed).ours.get(OVERLAP))
    cases = [draw(seed) for seed in itertools.islice(seeds, 3)]
    cases = [replace(c, hooks=tuple(h for h in c.hooks if h != "experts")) for c in cases]
    assert [found for found in faults(cases) if found] == []


def features(case):
    both, ours = case.both, case.ours
    if case.pattern:
        yield from (f"Mamba, {kind}" for kind in (case.layout, case.batches, *case.pattern))
        yield f"Mamba, {ours.get('recompute_granularity')} recomputation"
    if case.model == "delta net":
        yield f"delta net, {'packs' if case.batches in PACKS else 'samples'}"
    if both.get("activation_func") and both["add_bias_linear"]:
        kind = "grouped" if ours["moe_grouped_gemm"] else "sequential"
        yield f"gpt-oss, {kind}, {'fused' if ours['bias_activation_fusion'] else 'unfused'}"


@pytest.mark.megatron(since="0.16", until="0.16")
def test_the_usual_seeds_reach_the_newer_models():
    drawn = {name for seed in (*QUICK, *SLOW) for name in features(draw(seed))}
    mamba = ["tp", "sp", "pp", "ring", "sp, ep", "padded", "*", "-", "E", "selective recomputation"]
    wanted = {*(f"Mamba, {kind}" for kind in mamba), "delta net, packs", "delta net, samples"}
    wanted |= {"gpt-oss, grouped, fused", "gpt-oss, grouped, unfused", "gpt-oss, sequential, fused"}
    assert wanted <= drawn
