"""Runs Megatron's own `pretrain()` on a small indexed dataset, from command-line flags.

    pretrain(tmp_path, f"{PLAIN} --tensor-model-parallel-size 2", world=2)
    pretrain(tmp_path, PLAIN, side=on_reference)

Each rank returns its `iterations`, `losses` (None before the last pipeline stage), `grad_norms`
and `exit` status. Weights and data do not depend on the layout, so runs can be compared.
"""

import functools
import inspect
import os
import shlex
import sys
from pathlib import Path

from tests.support import stock_mends
from tests.support.rank import device, megatron_release, on_npu_side
from tests.support.ranks import on_npu

BASE = """
    --num-layers 2 --hidden-size 32 --ffn-hidden-size 64 --num-attention-heads 4
    --seq-length 16 --max-position-embeddings 16 --hidden-dropout 0 --attention-dropout 0
    --micro-batch-size 1 --global-batch-size 4 --train-iters 4 --lr 3e-3 --lr-decay-iters 8
    --tokenizer-type NullTokenizer --vocab-size 63 --make-vocab-size-divisible-by 8
    --split 90,10,0 --num-workers 0 --eval-iters 0 --eval-interval 100 --log-interval 1
    --distributed-backend nccl --distributed-timeout-minutes 4
"""
#: Turns off the defaults for which stock Megatron needs NVIDIA's libraries.
PLAIN = """
    --transformer-impl local --no-gradient-accumulation-fusion --no-masked-softmax-fusion
    --no-rope-fusion --no-persist-layer-norm
"""
LLAMA = """
    --normalization RMSNorm --swiglu --disable-bias-linear --position-embedding-type rope
    --group-query-attention --num-query-groups 2 --untie-embeddings-and-output-weights
"""


def pretrain(folder, flags, *, side=on_npu, after_step=None, **options):
    """`flags` is a text or a list, and overrides `BASE`. `options` are those of `on_npu`.

    `after_step(iteration, model)` is a module-level function that each rank calls. What it
    returns comes back as `observed`, an entry per step.
    """
    flags = shlex.split(flags) if isinstance(flags, str) else [str(flag) for flag in flags]
    return side(
        pretrain_here, Path(folder), flags, after_step, init=False, training=True, **options
    )


def pretrain_here(folder, flags, after_step=None):
    """The inside of one rank, for tests that have more to do there."""
    from megatron.training import training

    if not on_npu_side():
        stock_mends.skip_building_extensions()
    # Megatron demands 1 for tensor and context parallelism, and anything else for FSDP.
    sharded = any("fsdp" in flag for flag in flags)
    os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "8" if sharded else "1")
    sys.argv = ["pretrain", *BASE.split(), "--data-path", str(folder / "corpus"), *flags]
    report = {"iterations": [], "losses": [], "grad_norms": [], "observed": [], "exit": None}
    models, log = [], training.training_log

    def record(*args, **kwargs):
        given = inspect.signature(log).bind(*args, **kwargs).arguments
        loss, grad_norm = given["loss_dict"].get("lm loss"), given["grad_norm"]
        report["iterations"].append(given["iteration"])
        report["losses"].append(None if loss is None else float(loss))
        report["grad_norms"].append(None if grad_norm is None else float(grad_norm))
        if after_step:
            report["observed"].append(after_step(given["iteration"], models[0]))
        return log(*args, **kwargs)

    def provide_model(*args, **kwargs):
        models.append(_model(*args, **kwargs))
        return models[-1]

    training.training_log = record
    try:
        start(provide_model, _datasets, _forward)
    except SystemExit as stop:
        if not report["iterations"]:
            raise
        report["exit"] = stop.code
    return report


def start(provide_model, provide_datasets, forward):
    """Calls `pretrain()` with the flags in `sys.argv`, in the way of this release."""
    from megatron.core.enums import ModelType
    from megatron.training import argument_utils, arguments, global_vars, training

    parts = {
        "train_valid_test_dataset_provider": provide_datasets,
        "model_provider": provide_model,
        "model_type": ModelType.encoder_or_decoder,
        "forward_step_func": forward,
    }
    if megatron_release() >= (0, 18):
        args = arguments.parse_and_validate_args()
        parts["cfg_container"] = argument_utils.pretrain_cfg_container_from_args(args)
    if megatron_release() >= (0, 20):
        global_vars.set_run_config(parts["cfg_container"])
    if megatron_release() == (0, 20):
        global_vars.initialize_runtime_services(args, training=True)
    training.pretrain(**parts)


def _model(pre_process=True, post_process=True, vp_stage=None, config=None, pg_collection=None):
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
    from megatron.training import arguments, get_args

    from tests.support.gpt import fill_weights

    args = get_args()
    config = config or arguments.core_transformer_config_from_args(args)
    use_te = args.transformer_impl == "transformer_engine"
    model = GPTModel(
        config,
        get_gpt_decoder_block_spec(config, use_te, args.normalization, vp_stage=vp_stage),
        vocab_size=max(64, args.vocab_size + 1),
        max_sequence_length=args.max_position_embeddings,
        pre_process=pre_process,
        post_process=post_process,
        share_embeddings_and_output_weights=not args.untie_embeddings_and_output_weights,
        position_embedding_type=args.position_embedding_type,
        vp_stage=vp_stage,
        pg_collection=pg_collection,
    )
    if not args.init_model_with_meta_device:
        fill_weights(model)
    return model


def write_corpus(prefix):
    """Each document counts upwards, so it can be learnt."""
    import numpy
    import torch
    from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

    builder = IndexedDatasetBuilder(f"{prefix}.bin", dtype=numpy.int32)
    for start in range(100):
        document = (start + torch.arange(20 + start % 30)) % 62
        builder.add_document(document, [len(document)])
    builder.finalize(f"{prefix}.idx")


def _datasets(sizes, vp_stage=None):
    import torch
    from megatron.core.datasets.blended_megatron_dataset_builder import (
        BlendedMegatronDatasetBuilder,
    )
    from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig
    from megatron.training import get_args, get_tokenizer

    args = get_args()
    if torch.distributed.get_rank() == 0 and not Path(f"{args.data_path[0]}.idx").exists():
        write_corpus(args.data_path[0])
    torch.distributed.barrier()
    config = GPTDatasetConfig(
        random_seed=args.seed,
        sequence_length=args.seq_length,
        blend=(args.data_path, None),
        split=args.split,
        tokenizer=get_tokenizer(),
        reset_position_ids=False,
        reset_attention_mask=False,
        eod_mask_loss=False,
    )
    # Every rank reads the data itself.
    return BlendedMegatronDatasetBuilder(GPTDataset, sizes, lambda: True, config).build()


_datasets.is_distributed = True


def _forward(batches, model):
    batch = {name: _own_tokens(name, value).to(device()) for name, value in next(batches).items()}
    losses = model(
        batch["tokens"], batch["position_ids"], batch["attention_mask"], labels=batch["labels"]
    )
    return losses, functools.partial(_loss, batch["loss_mask"])


def _own_tokens(name, value):
    """Context parallelism gives a rank one chunk from each end of the sequence."""
    import torch
    from megatron.core import parallel_state

    rank = parallel_state.get_context_parallel_rank()
    dim = 2 if name == "attention_mask" else 1
    chunks = value.chunk(2 * parallel_state.get_context_parallel_world_size(), dim)
    return torch.cat([chunks[rank], chunks[-1 - rank]], dim)


def _loss(mask, losses):
    import torch

    total, tokens = (losses.float() * mask).sum(), mask.sum().to(torch.int)
    return total, tokens, {"lm loss": torch.stack([total.detach(), tokens.float()])}
