"""The jobs that run on both sides, with Megatron's default spec and fusions."""

import dataclasses

from tests.support.pretrain import PLAIN


@dataclasses.dataclass(frozen=True)
class Job:
    flags: str
    world: int = 1
    #: For `job.train`.
    documents: tuple | None = None
    own_weights: bool = False
    #: Fixes of faults that the GPU's side has too, as docs/differences.md lists them.
    without: tuple = ()


ROPE = (
    "--normalization RMSNorm --position-embedding-type rope --untie-embeddings-and-output-weights"
)
GQA = f"{ROPE} --group-query-attention --num-query-groups 2"
LLAMA = f"{GQA} --swiglu --disable-bias-linear"
EXPERTS = "--num-experts 4 --moe-ffn-hidden-size 32 --moe-aux-loss-coeff 0.01"
GROUPED = f"{EXPERTS} --moe-grouped-gemm --moe-token-dispatcher-type alltoall"
MOE = f"{LLAMA} {GROUPED}"
SHARED = "--moe-shared-expert-intermediate-size 32"
FUSED_ROUTING = "--moe-permute-fusion --moe-router-fusion"
MLA = f"""{ROPE} --swiglu --disable-bias-linear --multi-latent-attention --qk-layernorm
    --kv-lora-rank 16 --qk-head-dim 16 --qk-pos-emb-head-dim 16 --v-head-dim 16"""
DEEPSEEK = f"""{MLA} {GROUPED} {SHARED} --q-lora-rank 32 --num-experts 8 --moe-layer-freq [0,1]
    --moe-router-score-function sigmoid --moe-router-enable-expert-bias --moe-router-dtype fp32
    --moe-router-bias-update-rate 0.01 --moe-router-num-groups 2 --moe-router-group-topk 1
    --moe-router-topk-scaling-factor 2.5 --moe-router-load-balancing-type seq_aux_loss"""
GPT_OSS = f"""{GQA} {GROUPED} --quick-geglu --glu-linear-offset 1 --activation-func-clamp-value 0.7
    --softmax-type learnable --window-size 8,0 --window-attn-skip-freq 2 --no-bias-dropout-fusion
    --moe-router-load-balancing-type none"""
DELTA_NET = f"""{LLAMA} --experimental-attention-variant gated_delta_net --linear-attention-freq 2
    --linear-key-head-dim 32 --linear-value-head-dim 32 --linear-num-key-heads 2
    --linear-num-value-heads 4 --attention-output-gate --qk-layernorm --apply-layernorm-1p
    --seq-length 160 --max-position-embeddings 160"""
ZERO = "--use-distributed-optimizer"
PRECISE = f"{LLAMA} --bf16 {ZERO} --use-precision-aware-optimizer"
BF16_MOMENTS = f"{PRECISE} --exp-avg-dtype bf16 --exp-avg-sq-dtype bf16"
TP = "--tensor-model-parallel-size 2"
ONE_ROW = "--micro-batch-size 1 --global-batch-size 2"
FULL, PADDED = ((12, 12), (8, 8), (12, 12)), ((9, 12), (7, 8), (12, 12))
CLAMP = ("activation_clamp",)

JOBS = {
    # Dense layers.
    "gpt": Job(""),
    "gpt_qk_norm": Job("--qk-layernorm"),
    "gelu_unfused": Job("--no-bias-gelu-fusion --no-bias-dropout-fusion"),
    "gelu_no_bias": Job("--disable-bias-linear"),
    "te_gelu": Job("--use-te-activation-func --no-bias-gelu-fusion"),
    "post_norm_residual": Job("--apply-residual-connection-post-layernorm"),
    "llama": Job(LLAMA),
    "llama_biases": Job(f"{GQA} --swiglu"),
    "te_swiglu": Job(f"{LLAMA} --use-te-activation-func --no-bias-swiglu-fusion"),
    "qwen2": Job(f"{LLAMA} --add-qkv-bias"),
    "qwen3": Job(f"{LLAMA} --qk-layernorm --kv-channels 32 --norm-epsilon 1e-6"),
    "nemotron": Job("--apply-layernorm-1p --squared-relu --disable-bias-linear"),
    "mtp": Job(f"{LLAMA} --mtp-num-layers 2"),
    "loss_native": Job(f"{LLAMA} --cross-entropy-loss-fusion"),
    "loss_te": Job(f"{LLAMA} --cross-entropy-loss-fusion --cross-entropy-fusion-impl te"),
    "recomputed": Job(f"{LLAMA} --recompute-granularity selective --recompute-modules layernorm"),
    "local_gpt": Job(PLAIN),
    "local_llama": Job(f"{LLAMA} {PLAIN}"),
    # Attention.
    "window": Job(f"{LLAMA} --window-size 8,0"),
    "off_by_one": Job(f"{LLAMA} --softmax-type off-by-one"),
    "output_gate": Job(f"{LLAMA} --attention-output-gate"),
    "rope_partial": Job(f"{LLAMA} --rotary-percent 0.5"),
    "rope_interleaved": Job(f"{LLAMA} --rotary-interleaved"),
    "rope_scaled": Job(f"{LLAMA} --use-rope-scaling --rotary-base 500000"),
    "mla": Job(f"{MLA} --rope-type rope --no-rope-fusion"),
    "mla_yarn": Job(f"{MLA} --q-lora-rank 32 --rotary-scaling-factor 40 --mscale-all-dim 1"),
    "delta_net": Job(DELTA_NET),
    # Experts.
    "moe_gelu": Job("--num-experts 4 --no-bias-gelu-fusion"),
    "moe": Job(MOE),
    "moe_sequential": Job(f"{LLAMA} {EXPERTS}"),
    "moe_biases": Job(f"{GQA} {GROUPED} --swiglu --no-bias-dropout-fusion"),
    "moe_fused": Job(f"{MOE} {FUSED_ROUTING}"),
    "moe_capacity": Job(f"{MOE} --moe-expert-capacity-factor 1"),
    "moe_padded": Job(f"{MOE} --moe-expert-capacity-factor 1 --moe-pad-expert-input-to-capacity"),
    "moe_z_loss": Job(f"{MOE} --moe-z-loss-coeff 0.01"),
    "moe_shared_gate": Job(f"{MOE} {SHARED} --moe-shared-expert-gate --moe-shared-expert-overlap"),
    "moe_latent": Job(f"{MOE} --moe-latent-size 32"),
    "moe_empty_experts": Job(f"{MOE} {ONE_ROW} --num-experts 32 --num-layers 1"),
    "moe_clamped": Job(f"{MOE} --activation-func-clamp-value 0.5", without=CLAMP),
    "llama4": Job(
        f"{MOE} {SHARED} --no-rope-freq 2 --qk-l2-norm --moe-router-topk 1 "
        "--moe-apply-probs-on-input --moe-router-score-function sigmoid --moe-router-pre-softmax"
    ),
    "gpt_oss": Job(GPT_OSS, without=CLAMP),
    "deepseek": Job(f"{DEEPSEEK} --mtp-num-layers 1"),
    "deepseek_fused": Job(f"{DEEPSEEK} {FUSED_ROUTING}"),
    # Initial weights and optimizers.
    "cpu_init_gpt": Job("--use-cpu-initialization", own_weights=True),
    "cpu_init_deepseek": Job(f"{DEEPSEEK} --use-cpu-initialization", own_weights=True),
    "sgd": Job(f"{LLAMA} --optimizer sgd --lr 0.1"),
    "distributed_optimizer": Job(f"{LLAMA} {ZERO}"),
    "decoupled_lr": Job(f"{LLAMA} --decoupled-lr 1e-2 --decoupled-min-lr 1e-3"),
    # Half precision, where TransformerEngine's attention is cuDNN's or FlashAttention.
    "bf16_gpt": Job("--bf16"),
    "bf16_llama": Job(f"{LLAMA} --bf16 {ZERO} --train-iters 20"),
    "bf16_moe": Job(f"{MOE} --bf16 --moe-permute-fusion --moe-router-dtype fp32"),
    "bf16_deepseek": Job(f"{DEEPSEEK} --bf16"),
    "bf16_gpt_oss": Job(f"{GPT_OSS} --bf16", without=CLAMP),
    "bf16_delta_net": Job(f"{DELTA_NET} --bf16"),
    "bf16_packed": Job(f"{LLAMA} --bf16 {ONE_ROW}", documents=FULL),
    "bf16_packed_padded": Job(f"{LLAMA} --bf16 {ONE_ROW}", documents=PADDED),
    "bf16_mla_packed": Job(f"{MLA} --q-lora-rank 32 --bf16 {ONE_ROW}", documents=FULL),
    "bf16_fp32_residual": Job(f"{LLAMA} --bf16 --fp32-residual-connection"),
    "bf16_gradients": Job(f"{LLAMA} --bf16 --grad-reduce-in-bf16"),
    "bf16_qk_clip": Job(f"{MLA} --q-lora-rank 32 --bf16 --qk-clip --qk-clip-threshold 1"),
    "bf16_offload": Job(f"{PRECISE} --optimizer-cpu-offload --optimizer-offload-fraction 0.5"),
    "bf16_remainders": Job(f"{PRECISE} --train-iters 12"),
    "bf16_moments": Job(f"{BF16_MOMENTS} --train-iters 12"),
    "fp16": Job(f"{LLAMA} --fp16 --initial-loss-scale 1024"),
    "fp16_layer_scaling": Job("--fp16 --loss-scale 128 --apply-query-key-layer-scaling"),
    # Two cards.
    "dp": Job(LLAMA, 2),
    "tp": Job(TP, 2),
    "tp_sp": Job(f"{LLAMA} {TP} --sequence-parallel", 2),
    "pp": Job("--pipeline-model-parallel-size 2", 2),
    "ep": Job(f"{MOE} --expert-model-parallel-size 2", 2),
    "etp": Job(f"{MOE} {TP} --sequence-parallel", 2),
    "bf16_cp": Job(f"{LLAMA} --bf16 --context-parallel-size 2", 2),
    "bf16_cp_a2a": Job(f"{LLAMA} --bf16 --context-parallel-size 2 --cp-comm-type a2a", 2),
}

_SMALL = "--hidden-size 32 --ffn-hidden-size 32 --num-attention-heads 2 --train-iters 6"
#: Each kind of checkpoint. A record holds its files, so the models are smaller.
SAVED = {
    name: f"{flags} {_SMALL}"
    for name, flags in {
        "gpt": ZERO,
        "bf16": f"{LLAMA} --bf16 {ZERO}",
        "fp16": f"{LLAMA} --fp16 --initial-loss-scale 1024 {ZERO}",
        "reshardable": f"{LLAMA} {ZERO} --dist-ckpt-optim-fully-reshardable",
        "torch_format": f"{LLAMA} --bf16 {ZERO} --ckpt-format torch",
        "te_rng_tracker": f"{LLAMA} --bf16 {ZERO} --te-rng-tracker",
        "moe_biases": f"{JOBS['moe_biases'].flags} {ZERO}",
        "deepseek": f"{DEEPSEEK} --num-experts 4 --mtp-num-layers 1 {ZERO}",
        "delta_net": f"{DELTA_NET} --bf16 {ZERO}",
        "remainders": PRECISE,
        "bf16_moments": BF16_MOMENTS,
        "offload": f"{PRECISE} --optimizer-cpu-offload",
        "plain_adam": "",
        "plain_adam_bf16": f"{LLAMA} --bf16",
        "plain_adam_torch_format": "--ckpt-format torch",
        "sgd": f"{LLAMA} --optimizer sgd --lr 0.1",
    }.items()
}
