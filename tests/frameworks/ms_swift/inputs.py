"""Tiny random models with a tokenizer of bytes, and conversations of uneven length."""

import json
import random

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
# Large weights, so that a wrong position or mask moves the loss.
SHAPE = {
    "vocab_size": 384,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 512,
    "initializer_range": 0.1,
}
# No expert's weight is square: mcore-bridge tells a layout from the shape.
EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 48}
MODELS = {
    "qwen3": {"tie_word_embeddings": True},
    "qwen3-yarn": {
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 10000.0,
            "factor": 4.0,
            "original_max_position_embeddings": 128,
        }
    },
    "qwen3_moe": {**EXPERTS, "norm_topk_prob": True},
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "ernie4_5_moe": {"moe_num_experts": 8, "moe_k": 2, "moe_intermediate_size": 48},
    "minimax_m2": {"num_local_experts": 8, "num_experts_per_tok": 2},
    "qwen3_next": {
        **EXPERTS,
        "shared_expert_intermediate_size": 48,
        "layer_types": ["linear_attention", "full_attention"],
        "full_attention_interval": 2,
        "linear_num_key_heads": 4,
        "linear_num_value_heads": 8,
        "linear_key_head_dim": 16,
        "linear_value_head_dim": 16,
    },
}


def write_model(kind, folder):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind.partition("-")[0], **SHAPE, **MODELS[kind])
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for name, parameter in model.state_dict(keep_vars=True).items():
        if name.endswith("correction_bias"):
            # Its common part changes no choice, unless the bias is rounded to bf16.
            parameter.data = 32 + 0.1 * torch.randn(parameter.shape)
    model.save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)


def byte_tokenizer(*special, **named):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({byte: i for i, byte in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([*SPECIAL, *special])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token=SPECIAL[0], eos_token=SPECIAL[2], **named
    )


def conversations(count=48):
    rng = random.Random(0)

    def words():
        return " ".join(rng.choices(["ring", "rank", "shard", "norm", "npu"], k=rng.randint(1, 5)))

    return [
        {**conversation(words(), words()), "rejected_response": words() + "!"} for _ in range(count)
    ]


def conversation(question, answer):
    turns = {"user": question, "assistant": answer}
    return {"messages": [{"role": role, "content": text} for role, text in turns.items()]}


def write_rows(rows, path):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
