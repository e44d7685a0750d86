"""MindSpeed-LLM's flags for a model. Reference: its formulas, written out in plain torch."""

import math
import shlex

import pytest
import torch

from tests.support import arguments
from tests.support.errors import error_of
from tests.support.ranks import on_npu

SPEC = "--spec mindspeed_llm.tasks.models.spec.{}_spec layer_spec"
EXPERTS = "--num-experts 8 --moe-router-topk 3 --disable-bias-linear"
GROUPS = "--moe-router-num-groups 4 --moe-router-group-topk 2"
SCALED = "--moe-router-topk-scaling-factor 2.5"
TYPE = "--moe-router-load-balancing-type"
# By flags: whether the three best of the softmax are normalized, and what they are then scaled by.
ROUTERS = {
    f"--norm-topk-prob --moe-router-pre-softmax {SCALED}": (True, 1),
    f"--norm-topk-prob --moe-router-pre-softmax {SCALED} {TYPE} none": (False, 2.5),
    f"{TYPE} softmax_topk {GROUPS} {SCALED}": (False, 2.5),
    f"{TYPE} softmax_topk --norm-topk-prob {SCALED}": (True, 2.5),
    f"{TYPE} pai_megatron_aux_loss --seq-aux --norm-topk-prob {GROUPS} {SCALED}": (False, 1),
}
YARN = f"""{SPEC.format("deepseek")} --multi-latent-attention --qk-pos-emb-head-dim 16
    --qk-head-dim 8 --rope-scaling-type yarn --rope-scaling-factor 32 --beta-fast 8 --beta-slow 2
    --rope-scaling-mscale 1.5 --rope-scaling-mscale-all-dim 0.7 --rotary-base 50000
    --rope-scaling-original-max-position-embeddings 2048 --position-embedding-type rope"""


def first_layer(flags):
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
    from megatron.core.transformer.spec_utils import build_module
    from megatron.training.arguments import core_transformer_config_from_args

    config = core_transformer_config_from_args(arguments.validate(flags))
    spec = get_gpt_decoder_block_spec(config, True).layer_specs[0]
    return build_module(spec, config=config).npu()


def routes_and_rotations():
    from megatron.core import parallel_state, tensor_parallel

    parallel_state.initialize_model_parallel()
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    for flags, (is_normalized, scale) in ROUTERS.items():
        logits = torch.randn(12, 1, 8, requires_grad=True)
        best, places = logits[:, 0].softmax(-1).topk(3)
        best = scale * (best / best.sum(-1, keepdim=True) if is_normalized else best)
        wanted = torch.zeros(12, 8).scatter(1, places, best)
        ours = first_layer(f"{EXPERTS} {flags}").mlp.router.routing(logits.npu())[0].cpu()
        torch.testing.assert_close(ours, wanted)
        weights = torch.randn(12, 8)
        torch.testing.assert_close(
            *(torch.autograd.grad(p, logits, weights) for p in (ours, wanted))
        )

    attention = first_layer(YARN).self_attention
    angles, amplitude = attention.rotary_pos_emb(2)
    fast, slow = (8 * math.log(2048 / (2 * math.pi * n)) / math.log(50000) for n in (8, 2))
    ramp = (torch.arange(8) - math.floor(fast)) / (math.ceil(slow) - math.floor(fast))
    speeds = 50000 ** -(torch.arange(8) / 8) * (1 - ramp.clamp(0, 1) * (1 - 1 / 32))
    torch.testing.assert_close(angles[1, 0, 0, :8].cpu(), speeds)
    own, shared = (1 + 0.1 * mscale * math.log(32) for mscale in (1.5, 0.7))
    assert (amplitude, attention.softmax_scale) == pytest.approx(
        (own / shared, shared**2 / 24**0.5)
    )


def test_routers_and_yarn_compute_what_mindspeed_llm_does():
    on_npu(routes_and_rotations, training=True)


STAGES = "--num-layers 8 --pipeline-model-parallel-size 2"
LAYOUT = "pipeline_model_parallel_layout"
FIELDS = {
    SPEC.format("qwen3"): {"spec": None, "mtp_before_final_norm": False},
    f"{SPEC.format('bailing')} --mtp-num-layers 1": {"mtp_before_final_norm": True},
    f"{EXPERTS} --norm-topk-prob --mtp-num-layers 1": {"mtp_before_final_norm": True},
    f"{STAGES} --swap-attention --recompute-granularity full": {
        "fine_grained_activation_offloading": True
    },
    "--spec my.own spec": {"spec": ["my.own", "spec"]},
    f"{STAGES} --num-layer-list 3,5": {LAYOUT: "Ettt|tttttL", "num_layers": 8},
    f"{STAGES} {EXPERTS} --noop-layers 1,7 --first-k-dense-replace 3 --moe-layer-freq -1 "
    "--num-layers-per-virtual-pipeline-stage 2": {
        LAYOUT: "Et|tt|tt|tL",
        "num_layers": 6,
        "moe_layer_freq": [0, 0, 1, 1, 1, 1],
        "num_layers_per_virtual_pipeline_stage": None,
    },
    f"{EXPERTS} --seq-aux {TYPE} none": {"moe_router_load_balancing_type": ["seq_aux_loss"]},
    "--moe-tp-extend-ep --tensor-model-parallel-size 2 --expert-model-parallel-size 3": {
        "expert_model_parallel_size": 6,
        "expert_tensor_parallel_size": 1,
    },
}
REFUSED = {
    SPEC.format("gemma2"): "gemma2_spec: this model is MindSpeed-LLM's own",
    SPEC.format("later"): "later_spec is a model of MindSpeed-LLM's own",
    f"{SPEC.format('bailing')} --mtp-num-layers 2": "only for one layer",
    "--norm-topk-prob --mtp-num-layers 1 --reset-attention-mask": "only for one layer",
    f"{EXPERTS} {GROUPS} --norm-topk-prob --moe-router-pre-softmax": "no such router",
    "--rope-scaling-type yarn": "only with --multi-latent-attention",
    f"{STAGES} --noop-layers 8": "each must be below --num-layers",
    f"{STAGES} --num-layer-list 3,4": "--num-layers as their sum",
    "--n-group 2 --of-its-own": "--of-its-own: Megatron has no such flag",
}


def parse_all(folder):
    from megatron.training.arguments import validate_args

    def planned(parser):
        parser.set_defaults(is_planned=True)
        return parser

    for flags, fields in FIELDS.items():
        assert vars(arguments.parse(flags)).items() >= fields.items(), flags
    for flags, message in REFUSED.items():
        assert message in error_of(arguments.parse, flags), flags
    job = f"""--handler-name GeneralPretrainHandler --append-eod --enable-hf2mg-convert
        --load {folder} --data-path 0.5 {folder}/ready 0.5 {folder}/raw.parquet"""
    assert arguments.parse(job, planned).mock_data
    prepared = arguments.parse(f"--handler-name GeneralPretrainHandler --data-path {folder}/ready")
    assert prepared.data_path == [f"{folder}/ready"] and not prepared.mock_data
    return error_of(arguments.parse, job), error_of(
        validate_args, arguments.parse(f"--load {folder}")
    )


def test_layouts_refusals_and_the_commands_that_prepare_a_job(tmp_path):
    for name in "ready.idx", "model.safetensors":
        (tmp_path / name).touch()
    ((asked, unasked),) = on_npu(parse_all, tmp_path, init=False, training=True)
    lines = [line for line in asked.splitlines() if line.startswith(" " * 6)]
    to_lines, tokenize, convert = map(shlex.split, lines)
    assert to_lines[3:] == ["parquet", f"{tmp_path}/raw.lines.jsonl", f"{tmp_path}/raw.parquet"]
    assert tokenize[2:5] == ["tools/preprocess_data.py", "--input", to_lines[4]]
    assert "--append-eod" in tokenize
    assert f"--data-path 0.5 {tmp_path}/ready 0.5 {tmp_path}/raw_text_document" in asked
    assert convert[:3] == ["npu-adapter", "import", str(tmp_path)] and lines[2] in unasked


def query_weights():
    from megatron.core import parallel_state, tensor_parallel

    from npu_adapter.patching.releases import find_megatron

    parallel_state.initialize_model_parallel()
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    flags = f"{YARN} --qk-layernorm"
    if error := error_of(first_layer, flags):
        return find_megatron().release, error
    projection = first_layer(flags).self_attention.linear_q_proj
    return find_megatron().release, [name for name, _ in projection.named_parameters()]


def test_a_query_without_a_low_rank_gets_no_norm():
    [(release, found)] = on_npu(query_weights, training=True)
    assert "gives the query a norm" in found if release >= (0, 19) else found == ["weight"]
