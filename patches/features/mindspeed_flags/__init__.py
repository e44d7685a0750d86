"""Launch scripts written for MindSpeed hold flags that Megatron's parser rejects. One with a plain
equivalent is read as that. For all the others, one error names the replacements.

A patch that supports such a flag declares it as a `Flag`, and its entry here is then ignored.
Retire it when such scripts are no longer carried over.
"""

from typing import Any

from npu_adapter.mcore.options.declarations import (
    CheckArguments,
    CheckConfig,
    Flag,
    MindSpeedFlag,
    Replacement,
)
from npu_adapter.mcore.options.mindspeed_flags import OverridingFlag
from npu_adapter.patching import Patch


def _renamed(option: str, megatrons: str, **settings: Any) -> MindSpeedFlag:
    return MindSpeedFlag(option, megatrons, megatrons[2:].replace("-", "_"), **settings)


def _without_effect(options: str, why: str, **settings: Any) -> list[MindSpeedFlag]:
    return [
        MindSpeedFlag(option, f"nothing, since {why}", **settings) for option in options.split()
    ]


def _part_of(main: str, options: str, **settings: Any) -> list[MindSpeedFlag]:
    return [MindSpeedFlag(option, f"a setting of {main}", **settings) for option in options.split()]


def _instead(options: str, advice: str) -> Replacement:
    return Replacement(options.split(), advice)


_KERNELS = {
    "--use-flash-attn": "attention",
    "--use-fused-rmsnorm": "RMSNorm",
    "--use-fused-swiglu": "SwiGLU",
    "--use-fused-rotary-pos-emb": "RoPE",
    "--use-fused-ring-attention-update": "merging of ring attention",
    "--use-fused-lightning-indexer": "indexing",
    "--use-fused-sparse-flash-attention": "sparse attention (from Megatron 0.19)",
}
_FLAGS = [
    Flag(
        option,
        on_config=False,
        action="store_true",
        help=f"Changes nothing: fused {kernel} is on by default.",
    )
    for option, kernel in _KERNELS.items()
]

# In the order in which they are read: a later one may need what an earlier one sets.
_MAPPED = [
    MindSpeedFlag(
        "--tokenizer-name-or-path",
        "--tokenizer-model",
        f"{__name__}.logic:tokenizer_path",
        metavar="PATH",
    ),
    MindSpeedFlag(
        "--tokenizer-type",
        "--tokenizer-type HuggingFaceTokenizer",
        f"{__name__}.logic:tokenizer_type",
        value="PretrainedFromHF",
    ),
    MindSpeedFlag(
        "--tokenizer-not-use-fast",
        "--tokenizer-hf-no-use-fast, where the release has it",
        f"{__name__}.logic:slow_tokenizer",
    ),
    MindSpeedFlag(
        "--moe-token-dispatcher-type",
        "--moe-token-dispatcher-type alltoall",
        {"moe_token_dispatcher_type": "alltoall"},
        value="alltoall_seq",
    ),
    _renamed("--moe-intermediate-size", "--moe-ffn-hidden-size", type=int),
    _renamed("--n-group", "--moe-router-num-groups", type=int),
    _renamed("--topk-group", "--moe-router-group-topk", type=int),
    _renamed("--routed-scaling-factor", "--moe-router-topk-scaling-factor", type=float),
    _renamed("--shared-expert-gate", "--moe-shared-expert-gate"),
    MindSpeedFlag(
        "--router-gating-in-fp32", "--moe-router-dtype fp32", {"moe_router_dtype": "fp32"}
    ),
    MindSpeedFlag(
        "--n-shared-experts",
        "--moe-shared-expert-intermediate-size, at that many times an expert's width",
        f"{__name__}.logic:shared_experts",
        type=int,
    ),
    _renamed("--multi-head-latent-attention", "--multi-latent-attention"),
    _renamed("--qk-rope-head-dim", "--qk-pos-emb-head-dim", type=int),
    _renamed("--qk-nope-head-dim", "--qk-head-dim", type=int),
    MindSpeedFlag(
        "--ulysses-degree-in-cp",
        "--cp-comm-type a2a+p2p and its sizes, if --context-parallel-algo is hybrid_cp_algo",
        f"{__name__}.logic:ulysses_within_ring",
        type=int,
    ),
    MindSpeedFlag(
        "--swap-modules",
        "--offload-modules, with those that lie in the named ones",
        f"{__name__}.logic:offloaded_modules",
        metavar="NAMES",
    ),
    MindSpeedFlag(
        "--swap-attention",
        "--fine-grained-activation-offloading, by default of qkv_linear, core_attn and attn_proj",
        f"{__name__}.logic:offloaded_attention",
    ),
    MindSpeedFlag(
        "--reuse-fp32-param",
        "--use-precision-aware-optimizer, for Adam in bf16 with --use-distributed-optimizer; "
        "otherwise nothing",
        f"{__name__}.logic:remainders",
    ),
    MindSpeedFlag(
        "--o2-optimizer",
        "--use-precision-aware-optimizer, with both moments in bf16",
        f"{__name__}.logic:half_precision_moments",
    ),
    _renamed("--use-ascend-mc2", "--tp-comm-overlap"),
    _renamed("--use-ascend-coc", "--tp-comm-overlap"),
    MindSpeedFlag(
        "--coc-parallel-num",
        "--tp-comm-overlap-pieces, if it is above 1",
        f"{__name__}.logic:overlap_pieces",
        type=int,
    ),
    MindSpeedFlag(
        "--disable-gloo-group",
        "--disable-gloo-process-groups, unless --ckpt-format torch needs those groups",
        f"{__name__}.logic:without_gloo",
    ),
    _renamed("--npu-deterministic", "--deterministic-mode"),
    _renamed("--op-cal-tflops", "--log-throughput"),
]

_BALANCING = "--moe-router-load-balancing-type"
_CONVERTS = "nothing in a plan; a real run stops, and prints the command that converts the weights"
# After the others, whose fields they read.
_OF_THE_MODEL = [
    OverridingFlag(
        "--spec",
        "Megatron's own layers, for the specs qwen3, qwen2_moe, bailing, deepseek and plm",
        f"{__name__}.models:spec",
        value="mindspeed_llm.*",
    ),
    OverridingFlag(
        "--rope-scaling-type",
        "--rope-type yarn with its settings, or rope for plm, under --multi-latent-attention",
        f"{__name__}.models:rope_scaling",
        choices=["yarn", "plm"],
    ),
    *_part_of("--rope-scaling-type", "--beta-fast --beta-slow", type=float),
    *_part_of(
        "--rope-scaling-type", "--rope-scaling-mscale --rope-scaling-mscale-all-dim", type=float
    ),
    *_part_of("--rope-scaling-type", "--rope-scaling-original-max-position-embeddings", type=int),
    OverridingFlag(
        "--norm-topk-prob",
        "with aux_loss, no --moe-router-pre-softmax and no scaling; with none or seq_aux_loss, "
        "nothing, as in MindSpeed-LLM",
        f"{__name__}.models:normalized_scores",
    ),
    OverridingFlag(
        "--seq-aux",
        f"{_BALANCING} seq_aux_loss in place of none; otherwise nothing, as in MindSpeed-LLM",
        f"{__name__}.models:sequence_loss",
    ),
    OverridingFlag(
        _BALANCING,
        "none, without groups, and with --moe-router-pre-softmax unless --norm-topk-prob is given",
        f"{__name__}.models:softmax_topk",
        value="softmax_topk",
    ),
    OverridingFlag(
        _BALANCING,
        "aux_loss with --moe-router-pre-softmax, without groups or scaling",
        f"{__name__}.models:pai_loss",
        value="pai_megatron_aux_loss",
    ),
    OverridingFlag(
        "--moe-tp-extend-ep",
        "--expert-tensor-parallel-size 1, and the expert-parallel size times the tensor-parallel",
        f"{__name__}.models:experts_over_tensor_ranks",
    ),
    OverridingFlag(
        "--first-k-dense-replace",
        "--moe-layer-freq, with that many dense layers first",
        f"{__name__}.models:dense_layers_first",
        type=int,
    ),
    OverridingFlag(
        "--noop-layers",
        "--num-layers without them, and the --pipeline-model-parallel-layout that they leave",
        f"{__name__}.models:without_layers",
        metavar="NUMBERS",
    ),
    OverridingFlag(
        "--num-layer-list",
        "--pipeline-model-parallel-layout",
        f"{__name__}.models:layers_by_stage",
        metavar="COUNTS",
    ),
]
_PREPARING = [
    OverridingFlag(
        "--handler-name",
        "nothing on prepared data, and mock data in a plan; otherwise the job stops, and prints "
        "the commands that prepare it",
        f"{__name__}.preparation:data",
        metavar="NAME",
    ),
    *_part_of("--handler-name", "--workers --n-subs", type=int),
    *_part_of("--handler-name", "--output-prefix", metavar="PATH"),
    *_part_of("--handler-name", "--json-keys", nargs="+"),
    *_part_of("--handler-name", "--append-eod"),
    OverridingFlag("--enable-hf2mg-convert", _CONVERTS, f"{__name__}.preparation:imported_weights"),
    OverridingFlag("--enable-mg2hf-convert", _CONVERTS, f"{__name__}.preparation:exported_weights"),
    *_part_of("the conversion", "--model-type-hf --hf-cfg-dir --hf-save-dir", metavar="NAME"),
]

_LAYOUT = "the kernel's mode and layout follow from the layer's mask and the packing"
_TUNES = "it tunes MindSpeed's own implementation"
_WITHOUT_EFFECT = [
    *_without_effect("--use-fused-moe-token-permute-and-unpermute", "the kernel is on by default"),
    *_without_effect(
        "--moe-permutation-async-comm --moe-allgather-overlap-comm --moe-fb-overlap",
        "it changes only speed; --moe-alltoall-overlap-comm hides the all-to-alls",
    ),
    *_without_effect(
        "--use-cp-send-recv-overlap --enable-backward-overlap-ag-with-matmul",
        "these transfers always overlap",
    ),
    *_without_effect("--use-fusion-attn-v2 --megatron-cp-in-bnsd --mla-fa-without-pad", _LAYOUT),
    *_without_effect("--shape-order", _LAYOUT, metavar="ORDER"),
    *_without_effect("--sparse-mode", _LAYOUT, choices=["0", "2"]),
    *_without_effect("--attention-mask-type", _LAYOUT, choices=["causal"]),
    *_without_effect("--coc-fused-kernel --mla-mm-split --mtp-mem-efficient-logits", _TUNES),
    *_without_effect("--o2-gradient", "MindSpeed-LLM does not read it either"),
    *_without_effect("--use-mcore-models", "Megatron Core's models are the default"),
    *_without_effect("--coc-mode", _TUNES, type=int),
    *_without_effect(
        "--optimization-level", "patches are switched with NPU_ADAPTER_DISABLE", type=int
    ),
]

_SELECTIVE = "use --recompute-granularity selective --recompute-modules"
_LACKING = "this feature has no equivalent; train without it, or stay on MindSpeed"
_OWN_MODELS = "deepseek4 gemma2 grok hunyuan longcat mamba minicpm minimax phi35_moe qwen3_next"
_REPLACED = [
    Replacement(
        ["--sparse-mode " + mode for mode in "1345678"] + ["--attention-mask-type general"],
        "remove it; ask for a window with --window-size, and for documents with "
        "--reset-attention-mask",
    ),
    _instead("--pre-tockens --next-tockens --sliding-window", "use --window-size LEFT,RIGHT"),
    _instead("--interleave-sliding-window", "use --window-size with --window-attn-skip-freq"),
    Replacement(
        ["--rope-scaling-type llama3", "--low-freq-factor", "--high-freq-factor"],
        "use --use-rope-scaling and --rope-scaling-factor",
    ),
    _instead("--rope-scaling-beta-*", "use --beta-fast and --beta-slow"),
    Replacement(
        [f"--spec mindspeed_llm.*.{name}_spec" for name in _OWN_MODELS.split()],
        "this model is MindSpeed-LLM's own; describe it with Megatron's flags, or use ms-swift",
    ),
    _instead(
        "--enable-hf2mg-convert --enable-mg2hf-convert",
        "for a real run, convert with npu-adapter import or export",
    ),
    _instead("--partial-rotary-factor", "use --rotary-percent"),
    _instead("--add-rmsnorm-offset", "use --apply-layernorm-1p"),
    _instead(
        "--enable-dsa-indexer --index-n-heads --index-head-dim --index-topk --indexer-loss-coeff",
        "use --experimental-attention-variant dsa, and Megatron's --dsa-indexer-* flags",
    ),
    _instead(
        "--full-attention-interval --mamba-d-conv --mamba-expand --mamba-chunk-size "
        "--no-enable-linear-qkv",
        "use --experimental-attention-variant gated_delta_net, with --linear-attention-freq, "
        "--linear-conv-kernel-dim and --attention-output-gate",
    ),
    _instead("--use-global-aux-loss", "use --moe-router-load-balancing-type global_aux_loss"),
    Replacement(
        [f"{_BALANCING} group_limited_greedy", f"{_BALANCING} sparsemixer_topk"],
        "choose aux_loss, with --moe-router-pre-softmax or --moe-router-num-groups as needed",
    ),
    _instead("--fix-router", "use --moe-router-force-load-balancing"),
    _instead("--moe-unperm2-*", "use --overlap-moe-expert-parallel-comm"),
    _instead("--moe-zero-memory*", f"{_SELECTIVE} moe_act for grouped experts, or mlp"),
    _instead("--recompute-mla-up-proj --mla-zero-memory", f"{_SELECTIVE} mla_up_proj"),
    _instead(
        "--swap-layer-input --smart-swap --compress-dense "
        "--compress-activation --adaptive-recompute-* --recompute-in-* --recompute-module-list "
        "--enable-recompute-layers-per-pp-rank",
        "save memory with --recompute-granularity",
    ),
    _instead(
        "--pipeline-num-transformer-layers",
        "lay out uneven stages with --pipeline-model-parallel-layout",
    ),
    _instead(
        "--schedules-method --dualpipev-* --use-nanopipe* --optimize-send-recv-comm",
        "use the interleaved schedule, with --num-layers-per-virtual-pipeline-stage",
    ),
    _instead(
        "--variable-seq-lengths --no-pad-to-seq-lengths",
        "set variable_seq_lengths on the config; Megatron has no flag for it",
    ),
    _instead(
        "--hccl-group-buffer* --hccl-ep-group-buffer-* --hccl-op-mode",
        "set hccl_buffer_size and hccl_op_expansion_mode, for each group, in the file of "
        "--nccl-communicator-config-path",
    ),
    _instead("--fsdp2-config-path --layerzero* --enable-zero3", "use --use-torch-fsdp2"),
    _instead(
        "--virtual-optimizer --compress-optimizer",
        "use --swap-optimizer",
    ),
    _instead("--optimizer-selection", "remove it; --optimizer adam is the fused AdamW"),
    _instead(
        "--profile-export-type --profile-data-simplification",
        "remove it; --profile writes what torch_npu writes by default",
    ),
    _instead(
        "--nnodes --nproc-per-node --node-rank --master-addr --master-port",
        "give it to torchrun, before the script's name",
    ),
    _instead("--use-fused-lightning-indexer-*", "use --dsa-indexer-use-sparse-loss"),
    _instead(
        "--use-dsa-absorb --use-sparse-flash-attn --enable-mla-absorb",
        "remove it; dsa does this from Megatron 0.19",
    ),
    _instead("--use-triton-gdn", "set NPU_ADAPTER_ENABLE=fla_delta_rule"),
    _instead(
        "--enable-overlap-* --use-nd-matmul --unaligned-linear --cp-window-size --adaptive-cp-* "
        "--attention-mask-on-cpu "
        "--context-parallel-*cache-* --use-ulysses-allgather-kv --kv-head-repeat-* "
        "--moe-alltoall-mc2 --moe-bmm-mc2 --balanced-moe-* --trans-hot-expert-group-num "
        "--*expert-placement* --print-expert-load --mla-fa-divide-qk "
        "--mla-up-proj-tp-overlap --mla-swap-core-attn-out "
        "--use-naive-l2norm --use-triton-* --auto-settings* --automated-pipeline* --jit-compile "
        "--aiqos* --param-and-grad-buffer-pad --async-log-allreduce --hccl-slice-size "
        "--reset-bucket-group-order --target-nnodes --prof-file "
        "--use-fused-mhc --loss-compute-mode --loss-chunk-size",
        "remove it; this way to gain speed or memory has no equivalent",
    ),
    Replacement(["--tokenizer-type MagistralTokenizer"], "choose HuggingFaceTokenizer"),
    Replacement(["--moe-router-score-function sqrtsoftplus"], "use Megatron 0.18 or later"),
    Replacement(
        [
            *("--position-embedding-type alibi", "--position-embedding-type deepseek4"),
            *("--fp8-format hif8", "--rope-scaling-type longrope"),
        ],
        _LACKING,
    ),
    _instead(
        "--long-factor --short-factor --long-mscale --short-mscale --longrope-* --post-norm "
        "--gelu-tanh --query-pre-attn-scalar --*-logit-softcapping --input-embeds-norm "
        "--num-zero-experts --enable-mla-scale-* --enable-mhc --kv-compress --n-hash-layers",
        _LACKING,
    ),
    _instead(
        "--alibi-* --square-alibi-mask --fill-neg-inf --ema-decay --quant-states --quant-grads "
        "--qat-* --qad-* --no-use-gmm-fp8 --te-comparison-* --dist-train "
        "--use-multiparameter-* --use-*batch-invariant* --apply-rope-in-complex --ttp-* "
        "--enable-high-availability --npu-datadump --ai-framework",
        _LACKING,
    ),
]

PATCH = Patch(
    "mindspeed_flags",
    "Reads MindSpeed's flags as Megatron's, and names the replacement of those that have none.",
    options=[
        *_FLAGS,
        *_MAPPED,
        *_OF_THE_MODEL,
        *_PREPARING,
        *_WITHOUT_EFFECT,
        *_REPLACED,
        CheckArguments("npu_adapter.mcore.options.mindspeed_flags:check_arguments"),
        CheckArguments(f"{__name__}.preparation:check_load", first=True),
        CheckConfig("npu_adapter.mcore.options.mindspeed_flags:check_config"),
    ],
)
