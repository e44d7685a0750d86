"""Reference: stock Megatron's unfused rotary embedding."""

import inspect
from types import SimpleNamespace

import pytest
import torch

from tests.support.gpt import Job, Trainer, start_megatron, train, transformer_config
from tests.support.kernels import (
    BF16,
    F32,
    Parity,
    distance,
    leaf,
    sample,
    traced_training,
    with_gradients,
)
from tests.support.moe import operators_of
from tests.support.pretrain import LLAMA, PLAIN, pretrain
from tests.support.rank import device, on_npu_side
from tests.support.ranks import on_npu, on_reference
from tests.support.runs import assert_same_run

KERNEL = "npu::npu_rotary_mul"
PACKED = {"shape": (12, 3, 8), "angles": (8, 1, 1, 8), "ends": [0, 4, 12]}
SPLIT = {**PACKED, "shape": (6, 3, 8)}
CASES = {
    "half": {},
    "interleaved": {"interleaved": True},
    "partial": {"angles": (6, 1, 1, 4)},
    "partial and interleaved": {"angles": (6, 1, 1, 4), "interleaved": True},
    "angles for each sample": {"angles": (6, 2, 1, 8)},
    "bf16 angles": {"angles_dtype": BF16},
    "YaRN scale above 1": {"angles": (6, 1, 1, 4), "mscale": 1.25},
    "YaRN scale below 1": {"mscale": 0.75},
    "latent attention": {"latent": True},
    "inverse": {
        "latent": True,
        "inverse": True,
        "mla_output_remove_interleaving": True,
        "since": "0.20",
    },
    "packed": PACKED,
    "packed, with an empty sequence": {**PACKED, "ends": [0, 4, 4, 12]},
    "packed, partial and interleaved": {**PACKED, "angles": (8, 1, 1, 4), "interleaved": True},
    "packed, angles for each token": {**PACKED, "angles": (12, 1, 1, 8), "since": "0.15"},
    "packed, longest given": {**PACKED, "angles": (12, 1, 1, 8), "max_seqlen": 8, "since": "0.20"},
    "packed, rank 0 of 2": {**SPLIT, "rank": 0, "since": "0.13"},
    "packed, rank 1 of 2": {**SPLIT, "rank": 1, "since": "0.13"},
    "packed, fusion off": {**PACKED, "fusion": False},
    "packed and latent, fusion off": {**PACKED, "fusion": False, "latent": True, "mscale": 0.75},
    "rank 1 of 2, fusion off": {**SPLIT, "rank": 1, "fusion": False, "since": "0.13"},
    "interleaved, fusion off": {"interleaved": True, "fusion": False},
    "a framework's angles for this rank's tokens": {
        **SPLIT,
        "angles": (6, 1, 1, 8),
        "rank": 1,
        "fusion": False,
        "replaced": "thd",
        "since": "0.13",
    },
    "a framework's scale, packed": {**PACKED, "fusion": False, "replaced": "bshd"},
    "fusion passes a framework's function by": {**PACKED, "replaced": "bshd", "passed_by": True},
    "outside: wide heads": {"shape": (2, 1, 1, 896), "angles": (2, 1, 1, 896)},
    "outside: many heads": {"shape": (6, 2, 500, 8), "interleaved": True},
    "outside: interleaved for each sample": {"angles": (6, 2, 1, 8), "interleaved": True},
    "outside: trained angles": {"trained": True},
}


def run_case(dtype, replaced=None, passed_by=False, **case):
    """`replaced` names the inner function that is replaced, in the ways that mcore-bridge does."""
    from megatron.core.models.common.embeddings import rope_utils

    bshd = rope_utils._apply_rotary_pos_emb_bshd
    replacements = {
        "thd": lambda t, cu_seqlens, freqs, **_: bshd(t.unsqueeze(1), freqs).squeeze(1),
        "bshd": lambda t, freqs, **_: bshd(t, freqs, mscale=0.5),
    }
    with pytest.MonkeyPatch.context() as patch:
        if replaced and (on_npu_side() or not passed_by):
            patch.setattr(rope_utils, f"_apply_rotary_pos_emb_{replaced}", replacements[replaced])
        return rotated(dtype, **case)


def rotated(dtype, fusion=True, **case):
    from megatron.core.models.common.embeddings.rope_utils import apply_rotary_pos_emb as apply

    torch.manual_seed(0)
    config = transformer_config(Job(config={"rotary_interleaved": case.get("interleaved", False)}))
    config.apply_rope_fusion = fusion and on_npu_side()
    config.multi_latent_attention = "latent" in case
    x = leaf(sample(*case.get("shape", (6, 2, 3, 8))), dtype)
    angles = leaf(sample(*case.get("angles", (6, 1, 1, 8))), case.get("angles_dtype", F32))
    known = inspect.signature(apply).parameters
    options = {name: value for name, value in case.items() if name in known}
    if "latent" in case and "mla_rotary_interleaved" in known:
        options["mla_rotary_interleaved"] = True
    if "ends" in case:
        options["cu_seqlens"] = torch.tensor(case["ends"], dtype=torch.int32, device=device())
    if "rank" in case:
        options["cp_group"] = SimpleNamespace(size=lambda: 2, rank=lambda: case["rank"])
    leaves = (x, angles) if angles.requires_grad_("trained" in case).requires_grad else (x,)
    return with_gradients(apply(x, angles, config, **options), *leaves)


PARITY = Parity(run_case, CASES)


@PARITY.each
def test_values_and_gradients_match_stock(name, dtype):
    operators = PARITY.check(name, dtype)
    assert (KERNEL in operators) != name.startswith("outside")


@pytest.mark.parametrize("interleaved", [False, True])
def test_training_with_the_fusion_flag_calls_the_kernel_and_matches_stock(interleaved):
    settings = {"rotary_interleaved": interleaved}
    job = Job(steps=2, config={**settings, "apply_rope_fusion": True})
    ours, operators = on_npu(traced_training, job)[0]
    assert {KERNEL, f"{KERNEL}_backward"} <= operators
    assert_same_run(ours, on_reference(train, job.but(config=settings))[0], relative=True)


def cosines_in_a_step():
    trainer = Trainer(
        Job(
            config={
                "recompute_granularity": "full",
                "recompute_method": "uniform",
                "recompute_num_layers": 1,
            }
        )
    )
    with torch.autograd.profiler.profile() as profile:
        trainer.train_step()
    return [event.name() for event in profile.kineto_results.events()].count("aten::cos")


def test_cos_and_sin_are_computed_once_for_all_layers_and_micro_batches():
    # The emulator hands each operator on to the CPU's, which the profiler may list too.
    assert on_npu(cosines_in_a_step)[0] in (1, 2)


def latent_attention(rope_type):
    from megatron.core.models.common.embeddings import rope_utils
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.transformer import MLATransformerConfig
    from megatron.core.transformer.enums import AttnBackend

    import npu_adapter

    sizes = {"q_lora_rank": 8, "kv_lora_rank": 8, "qk_head_dim": 8, "qk_pos_emb_head_dim": 4}
    config = MLATransformerConfig(
        num_layers=1,
        hidden_size=32,
        num_attention_heads=4,
        v_head_dim=4,
        rope_type=rope_type,
        apply_rope_fusion=True,
        hidden_dropout=0,
        attention_dropout=0,
        init_method_std=0.3,
        **sizes,
    )
    spec = get_gpt_layer_local_spec(multi_latent_attention=True)
    gpt = GPTModel(config, spec, 64, 8, position_embedding_type="rope").to(device())
    tokens = torch.arange(8, device=device())[None]

    def run():
        return with_gradients(gpt(tokens, tokens, None), *gpt.parameters())

    ours, operators = operators_of(run)
    config.attention_backend = AttnBackend.unfused
    with pytest.MonkeyPatch.context() as patch:
        name = "_apply_rotary_pos_emb_bshd"
        patch.setattr(rope_utils, name, npu_adapter.original(f"{rope_utils.__name__}:{name}"))
        return distance(ours, run()), operators


def both_latent_kinds():
    start_megatron()
    return [latent_attention(rope_type) for rope_type in ("rope", "yarn")]


def test_latent_attention_takes_the_flag_and_runs_on_both_kernels():
    for error, operators in on_npu(both_latent_kinds)[0]:
        assert {KERNEL, "npu::npu_fusion_attention"} <= operators
        assert error < 1e-4


def fusion_flags(iteration, model):
    return model.config.apply_rope_fusion, model.config.masked_softmax_fusion


@pytest.mark.megatron(since="0.16", training=True)
def test_pretrain_runs_with_its_default_rope_and_softmax_flags(tmp_path):
    common = f"{LLAMA} --bf16 --seq-length 32 --max-position-embeddings 32 --train-iters 2"
    defaults = PLAIN.replace("--no-rope-fusion", "").replace("--no-masked-softmax-fusion", "")
    (ours,) = pretrain(tmp_path, f"{defaults} {common}", after_step=fusion_flags)
    assert ours["observed"] == [(True, True)] * 2
    assert_same_run(
        ours, pretrain(tmp_path, f"{PLAIN} {common}", side=on_reference)[0], 2e-2, relative=True
    )


def fuses():
    return transformer_config(Job(config={"apply_rope_fusion": True})).apply_rope_fusion


def test_off_the_fusion_flag_is_dropped_with_a_notice():
    results = on_npu(fuses, disable=["rope"])
    assert results == [False] and "NPU_ADAPTER_DISABLE=rope" in results.output
