"""In place of Megatron-LM's script, which no wheel holds: a GPT on mock data, for Megatron 0.17."""

import functools

import torch
from megatron.core.datasets.blended_megatron_dataset_builder import BlendedMegatronDatasetBuilder
from megatron.core.datasets.gpt_dataset import (
    GPTDatasetConfig,
    MockGPTDataset,
    MockGPTLowLevelDataset,
)
from megatron.core.enums import ModelType
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
from megatron.core.utils import get_batch_on_this_cp_rank
from megatron.training import arguments, get_args, get_tokenizer, pretrain


def datasets(sizes, vp_stage=None):
    args = get_args()
    config = GPTDatasetConfig(
        random_seed=args.seed,
        sequence_length=args.seq_length,
        tokenizer=get_tokenizer(),
        reset_position_ids=False,
        reset_attention_mask=False,
        eod_mask_loss=False,
    )
    return BlendedMegatronDatasetBuilder(MockGPTDataset, sizes, lambda: True, config).build()


def model(config=None, **placement):
    args = get_args()
    config = config or arguments.core_transformer_config_from_args(args)
    return GPTModel(
        config,
        get_gpt_decoder_block_spec(config, True, args.normalization),
        vocab_size=args.padded_vocab_size,
        max_sequence_length=args.max_position_embeddings,
        share_embeddings_and_output_weights=not args.untie_embeddings_and_output_weights,
        position_embedding_type=args.position_embedding_type,
        **placement,
    )


def forward(batches, gpt):
    batch = get_batch_on_this_cp_rank({name: part.cuda() for name, part in next(batches).items()})
    inputs = batch["tokens"], batch["position_ids"], batch["attention_mask"]
    return gpt(*inputs, labels=batch["labels"]), functools.partial(loss, batch["loss_mask"])


def loss(mask, losses):
    total, tokens = (losses.float() * mask).sum(), mask.sum().to(torch.int)
    return total, tokens, {"lm loss": torch.stack([total.detach(), tokens.float()])}


if __name__ == "__main__":
    MockGPTLowLevelDataset.size = 100  # Indexing its 100,000 documents takes seconds.
    datasets.is_distributed = True
    pretrain(datasets, model, ModelType.encoder_or_decoder, forward)
