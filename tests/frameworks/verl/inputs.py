"""Tiny random models with a chat tokenizer of bytes, and data of uneven length."""

import random

import pandas
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "WANDB_MODE": "disabled"}
# Large weights, so that a wrong position or mask moves the loss.
_SHAPE = {
    "vocab_size": 384,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 512,
    "initializer_range": 0.1,
    "eos_token_id": 258,
}
_MODELS = {
    "qwen3": {"tie_word_embeddings": True},
    "qwen3_moe": {
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 48,
        "norm_topk_prob": True,
    },
}
_SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
_CHAT = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def write_model(kind, folder):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **_SHAPE, **_MODELS[kind])
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for name, parameter in model.named_parameters():
        if "norm" in name:
            torch.nn.init.normal_(parameter, 1, 0.2)
    model.save_pretrained(folder)
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({byte: index for index, byte in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(_SPECIAL)
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        pad_token=_SPECIAL[0],
        eos_token=_SPECIAL[2],
        chat_template=_CHAT,
    ).save_pretrained(folder)
    return str(folder)


def write_data(path, count):
    """Each row serves both SFT and reinforcement learning."""
    rng = random.Random(0)

    def turn(role):
        words = rng.choices(["ring", "rank", "shard", "norm", "npu"], k=rng.randint(1, 4))
        return {"role": role, "content": " ".join(words)}

    rows = []
    for _ in range(count):
        question = turn("user")
        reward = {"data_source": "letters", "reward_model": {"ground_truth": ""}}
        rows.append({"messages": [question, turn("assistant")], "prompt": [question], **reward})
    pandas.DataFrame(rows).to_parquet(path)
    return path
