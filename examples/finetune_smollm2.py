"""Loads SmolLM2 into Megatron's GPTModel, answers a prompt as transformers does, and fine-tunes.

Start it with torchrun: the ranks share each layer. It needs `pip install transformers`.
"""

import npu_adapter  # noqa: F401  # isort: skip

import argparse
import inspect
import os
import sys
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
import transformers
from megatron.core import parallel_state, tensor_parallel
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.inference import utils as inference_utils
from megatron.core.inference.contexts import StaticInferenceContext
from megatron.core.inference.engines import StaticInferenceEngine
from megatron.core.inference.model_inference_wrappers.gpt.gpt_inference_wrapper import (
    GPTInferenceWrapper,
)
from megatron.core.inference.sampling_params import SamplingParams
from megatron.core.inference.text_generation_controllers.text_generation_controller import (
    TextGenerationController,
)
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_with_transformer_engine_spec
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.transformer import TransformerConfig
from torch import Tensor

TOLERANCE = 1e-3
TEXT = (
    "Megatron splits each layer of a transformer over several devices. The adapter lets the same "
    "script run on Ascend cards: one import, and nothing else changes."
)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--model",
        default="HuggingFaceTB/SmolLM2-135M-Instruct",
        help="a Llama-style model, by its name on the Hugging Face hub or as a folder",
    )
    parser.add_argument("--text", type=Path, help="a file to train on (default: two sentences)")
    parser.add_argument("--sequence", type=int, default=128, help="tokens in a step")
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--prompt", default="What is the capital of France?")
    parser.add_argument("--new-tokens", type=int, default=16, help="the longest answer")
    args = parser.parse_args()
    if args.text and not args.text.is_file():
        parser.error(f"--text {args.text}: no such file")
    if args.sequence < 1 or args.new_tokens < 1:
        parser.error("--sequence and --new-tokens must be at least 1")
    if not args.prompt:
        parser.error("--prompt is empty")
    return args


def build_model(source: Any, ranks: int) -> Any:
    """Build the GPTModel that a transformers config describes."""
    rope = getattr(source, "rope_parameters", None) or source.rope_scaling or {}
    is_plain = source.model_type == "llama" and rope.get("rope_type", "default") == "default"
    if not is_plain or source.attention_bias or source.mlp_bias or source.hidden_act != "silu":
        sys.exit("--model: give a Llama-style model with SwiGLU, no biases and unscaled RoPE.")
    # SmolLM2's 3 groups of heads do not divide by 2 ranks, so empty groups are added. They give
    # no output and get no gradient.
    groups = -(-source.num_key_value_heads // ranks) * ranks
    config = TransformerConfig(
        num_layers=source.num_hidden_layers,
        hidden_size=source.hidden_size,
        ffn_hidden_size=source.intermediate_size,
        num_attention_heads=groups * source.num_attention_heads // source.num_key_value_heads,
        num_query_groups=groups,
        kv_channels=source.head_dim,
        normalization="RMSNorm",
        layernorm_epsilon=source.rms_norm_eps,
        gated_linear_unit=True,
        activation_func=torch.nn.functional.silu,
        add_bias_linear=False,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        tensor_model_parallel_size=ranks,
        gradient_accumulation_fusion=True,
    )
    return GPTModel(
        config,
        get_gpt_layer_with_transformer_engine_spec(),
        vocab_size=source.vocab_size,
        max_sequence_length=source.max_position_embeddings,
        position_embedding_type="rope",
        rotary_base=rope.get("rope_theta") or source.rope_theta,
        share_embeddings_and_output_weights=source.tie_word_embeddings,
    ).cuda()


def convert_weights(source: Any, config: Any) -> dict[str, Tensor]:
    """This rank's share of a transformers model, under the TransformerEngine spec's names."""
    groups = source.config.num_key_value_heads

    def share(weight: Tensor, dim: int = 0) -> Tensor:
        return weight.chunk(dist.get_world_size(), dim)[dist.get_rank()]

    def by_group(*weights: Tensor) -> Tensor:
        """Put each group's rows together, and add the empty groups."""
        rows = torch.cat([weight.unflatten(0, (groups, -1)) for weight in weights], dim=1)
        empty = rows.new_zeros(config.num_query_groups - groups, *rows.shape[1:])
        return torch.cat([rows, empty]).flatten(0, 1)

    state = {
        "embedding.word_embeddings.weight": share(source.model.embed_tokens.weight),
        "decoder.final_layernorm.weight": source.model.norm.weight,
    }
    if not source.config.tie_word_embeddings:
        state["output_layer.weight"] = share(source.lm_head.weight)
    for index, layer in enumerate(source.model.layers):
        attention, mlp = layer.self_attn, layer.mlp
        qkv = by_group(attention.q_proj.weight, attention.k_proj.weight, attention.v_proj.weight)
        weights = {
            "self_attention.linear_qkv.layer_norm_weight": layer.input_layernorm.weight,
            "self_attention.linear_qkv.weight": share(qkv),
            "self_attention.linear_proj.weight": share(by_group(attention.o_proj.weight.T)).T,
            "mlp.linear_fc1.layer_norm_weight": layer.post_attention_layernorm.weight,
            "mlp.linear_fc1.weight": torch.cat(
                [share(mlp.gate_proj.weight), share(mlp.up_proj.weight)]
            ),
            "mlp.linear_fc2.weight": share(mlp.down_proj.weight, dim=1),
        }
        state |= {f"decoder.layers.{index}.{name}": value for name, value in weights.items()}
    return state


@torch.no_grad()
def load_and_compare(source: Any, tokens: Tensor) -> Any:
    model = build_model(source.config, dist.get_world_size())
    model.load_state_dict(convert_weights(source, model.config))
    expected = source(tokens).logits
    logits = model(tokens.cuda(), None, None, runtime_gather_output=True)
    difference = (logits.cpu() - expected).abs().max().item()
    report(f"largest difference from transformers in {expected.numel()} logits: {difference:.2e}")
    if not difference <= TOLERANCE:
        sys.exit(f"FAILED: that is more than {TOLERANCE}.")
    return model


def start_engine(model: Any, tokenizer: Any, longest: int) -> Any:
    """Megatron's static engine, for one request. Its arguments differ between releases."""
    config, ranks = model.config, dist.get_world_size()
    settings = []
    if "inference_wrapper_config" in inspect.signature(GPTInferenceWrapper).parameters:
        from megatron.core.inference.model_inference_wrappers import inference_wrapper_config

        sizes = config.hidden_size, config.params_dtype, -1, model.vocab_size, 4 * ranks, longest
        settings = [inference_wrapper_config.InferenceWrapperConfig(*sizes)]
    wrapper = GPTInferenceWrapper(model, *settings, StaticInferenceContext(4 * ranks, longest))
    for_megatron = SimpleNamespace(
        tokenize=lambda text: tokenizer.encode(text, add_special_tokens=False),
        detokenize=lambda ids, **_: tokenizer.decode(ids, skip_special_tokens=True),
        eod=tokenizer.eos_token_id,
        bos=None,
        pad=tokenizer.pad_token_id,
        vocab_size=model.vocab_size,
    )
    controller = TextGenerationController(wrapper, for_megatron)
    is_paged = "buffer_size_gb" in inspect.signature(StaticInferenceEngine).parameters
    return StaticInferenceEngine(controller, **({"buffer_size_gb": 1} if is_paged else {}))


def answer_and_compare(model: Any, source: Any, tokenizer: Any, prompt: str, limit: int) -> None:
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": prompt}]
        prompt = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
    given = tokenizer(prompt, add_special_tokens=False, return_tensors="pt")
    length = given["input_ids"].shape[1]
    expected = source.generate(**given, max_new_tokens=limit, do_sample=False)[0, length:]
    engine = start_engine(model.eval(), tokenizer, length + limit)
    greedy = SamplingParams(top_k=1, num_tokens_to_generate=limit)
    (done,) = engine.generate(prompts=[prompt], sampling_params=greedy)
    done = done.merge() if hasattr(done, "merge") else done  # 0.16 returns a record.
    if hasattr(inference_utils, "InferenceMode"):  # From 0.18, an engine leaves it on.
        inference_utils.InferenceMode.unset_active()
    ours, theirs = (
        tokenizer.decode([int(token) for token in tokens], skip_special_tokens=True)
        for tokens in (done.generated_tokens, expected)
    )
    report(f"answer: {ours}")
    if ours != theirs:
        sys.exit(f"FAILED: transformers answers: {theirs}")


def fine_tune(module: Any, rows: list[Tensor], steps: int) -> None:
    model = DistributedDataParallel(module.config, DistributedDataParallelConfig(), module)
    optimizer = get_megatron_optimizer(OptimizerConfig(lr=2e-5, weight_decay=0.0), [model])
    for step in range(steps):
        row = rows[step % len(rows)].cuda()
        model.zero_grad_buffer()
        optimizer.zero_grad()
        loss = model(row[:, :-1], None, None, labels=row[:, 1:]).mean()
        loss.backward()
        finalize_model_grads([model])
        optimizer.step()
        report(f"step {step + 1}: loss {loss.item():.5f}")


def report(line: str) -> None:
    if dist.get_rank() == 0:
        print(line, flush=True)


def main() -> None:
    args = parse_arguments()
    text = args.text.read_text(encoding="utf-8") if args.text else TEXT
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    tokens = tokenizer(text, return_tensors="pt")
    rows = [row for row in tokens["input_ids"].split(args.sequence + 1, 1) if row.numel() > 1]
    if not rows:
        sys.exit(f"--text {args.text}: give a file of at least two tokens.")

    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl")
    parallel_state.initialize_model_parallel(dist.get_world_size())
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    source = transformers.AutoModelForCausalLM.from_pretrained(args.model).float().eval()
    model = load_and_compare(source, rows[0])
    answer_and_compare(model, source, tokenizer, args.prompt, args.new_tokens)
    del source
    fine_tune(model.train(), rows, args.steps)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
