"""The inside of a rank that trains under Megatron's `pretrain()`, the same on an NPU and a GPU.

No generator of a device decides a weight or a token. A change here makes the CUDA records stale.
"""

import functools
import os
import sys
import tempfile
import zlib
from pathlib import Path

import numpy
import torch

from tests.support import cuda, pretrain, stock_mends
from tests.support.gpt import fill_weights
from tests.support.rank import device, on_cuda_side, on_npu_side

# Adam's epsilon keeps the sign of a gradient that is only rounding from deciding an update.
BASE = """
    --num-layers 2 --hidden-size 64 --ffn-hidden-size 96 --num-attention-heads 4 --seq-length 32
    --max-position-embeddings 32 --hidden-dropout 0 --attention-dropout 0 --micro-batch-size 2
    --global-batch-size 4 --train-iters 4 --lr 3e-3 --lr-decay-style constant --adam-eps 1e-5
    --weight-decay 0.1 --tokenizer-type NullTokenizer --vocab-size 127 --mock-data --num-workers 0
    --eval-iters 0 --eval-interval 1000 --log-interval 1 --distributed-timeout-minutes 4
"""
SAVED_STEP = 3


def train(flags, documents=None, own_weights=False):
    """Return each step's loss and gradient norm, and sketches of the gradients of two steps.

    `documents` packs each sample: the (tokens, slots) of every document in it.
    """
    from megatron.core.utils import unwrap_model
    from megatron.training import training

    if not on_npu_side():
        stock_mends.skip_building_extensions()
    if on_cuda_side() and cuda.lacks_apex():
        flags += " --no-gradient-accumulation-fusion"
    os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = "1"
    sys.argv = ["pretrain", *BASE.split(), *flags.split()]
    report, train_step = {"losses": [], "grad_norms": [], "gradients": {}}, training.train_step

    def observed_step(forward, batches, chunks, optimizer, *args, **kwargs):
        step, update = len(report["losses"]) + 1, optimizer.step

        def observed_update():
            # Before they are clipped. Those of the third step follow from two updates.
            for name, weight in unwrap_model(chunks)[0].named_parameters():
                if step in (1, 3):
                    report["gradients"][f"{name} in step {step}"] = sketch(name, weight.main_grad)
            return update()

        optimizer.step = observed_update
        outcome = train_step(forward, batches, chunks, optimizer, *args, **kwargs)
        optimizer.step = update
        loss, norm = outcome[0].get("lm loss"), outcome[5]
        report["losses"].append(None if loss is None else float(loss))
        report["grad_norms"].append(None if norm is None else float(norm))
        return outcome

    training.train_step = observed_step
    provide_model = functools.partial(gpt_model, own_weights)
    pretrain.start(provide_model, datasets, functools.partial(forward_step, documents))
    return report


def train_and_save(flags):
    """On one rank. Return the report, and the files of the checkpoint of `SAVED_STEP`."""
    with tempfile.TemporaryDirectory() as folder:
        report = train(f"{flags} --save {folder} --save-interval {SAVED_STEP}")
        saved = [path for path in Path(folder).glob(f"iter_{SAVED_STEP:07}/**/*") if path.is_file()]
        files = {str(path.relative_to(folder)): numpy.fromfile(path, "uint8") for path in saved}
    return report, {name: torch.from_numpy(content) for name, content in files.items()}


def resume(flags, files):
    with tempfile.TemporaryDirectory() as folder:
        for name, content in files.items():
            Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
            content.numpy().tofile(Path(folder, name))
        Path(folder, "latest_checkpointed_iteration.txt").write_text(str(SAVED_STEP))
        return train(f"{flags} --load {folder}")


def sketch(name, tensor, projections=8):
    """The norm, and then sums with random signs. The root mean square of the differences of two
    tensors' sums estimates the norm of their difference, so a record need not hold the tensor."""
    values = tensor.detach().cpu().double().numpy().ravel()
    bits = random_stream(f"signs {name}").randint(0, 2, (projections, values.size))
    return [float(numpy.linalg.norm(values)), *((2 * bits - 1) @ values).tolist()]


def random_stream(name):
    """NumPy promises that this generator's numbers never change."""
    return numpy.random.RandomState(zlib.crc32(name.encode()))


def gpt_model(own_weights, config=None, vp_stage=None, **placement):
    """As Megatron-LM's pretrain_gpt.py builds it."""
    from megatron.core.models.gpt import GPTModel, gpt_layer_specs
    from megatron.core.models.gpt import experimental_attention_variant_module_specs as variants
    from megatron.training import arguments, get_args

    args = get_args()
    config = config or arguments.core_transformer_config_from_args(args)
    use_te = args.transformer_impl == "transformer_engine"
    if args.experimental_attention_variant:
        layers = variants.get_transformer_block_with_experimental_attention_variant_spec(config)
    else:
        layers = gpt_layer_specs.get_gpt_decoder_block_spec(
            config, use_te, args.normalization, args.qk_l2_norm
        )
    if args.mtp_num_layers:
        placement["mtp_block_spec"] = gpt_layer_specs.get_gpt_mtp_block_spec(config, layers, use_te)
    positions = ("position_embedding_type", "rotary_percent", "rotary_base")
    model = GPTModel(
        config,
        layers,
        args.padded_vocab_size,
        args.max_position_embeddings,
        share_embeddings_and_output_weights=not args.untie_embeddings_and_output_weights,
        rope_scaling=args.use_rope_scaling,
        **{name: getattr(args, name) for name in positions},
        **placement,
    )
    if not own_weights:
        fill_weights(model)
    return model


class Walks(torch.utils.data.Dataset):
    """Each token is a little above the one before, so there is something to learn."""

    def __init__(self, length):
        self.length = length

    def __len__(self):
        return 10_000

    def __getitem__(self, index):
        strides = random_stream(f"sample {index}").randint(1, 4, self.length + 1)
        return torch.from_numpy((7 * index + strides.cumsum()) % 126)


def datasets(sizes, vp_stage=None):
    from megatron.training import get_args

    return Walks(get_args().seq_length), None, None


datasets.is_distributed = True


def forward_step(documents, batches, model):
    rows = next(batches).to(device())
    length = rows.shape[1] - 1
    positions = torch.arange(length, device=device()).expand(len(rows), -1)
    counted, packing = torch.ones_like(positions, dtype=torch.float32), None
    mask = torch.ones(1, 1, length, length, dtype=torch.bool, device=device()).triu(1)
    if documents:
        positions = torch.cat([torch.arange(slots) for _, slots in documents])[None].to(device())
        real = torch.cat([torch.arange(slots) < tokens for tokens, slots in documents])
        counted, mask, packing = real[None].to(counted), None, packed(documents)
    else:
        mask = pretrain._own_tokens("attention_mask", mask)
    parts = rows[:, :-1], positions, rows[:, 1:], counted
    tokens, positions, labels, counted = (pretrain._own_tokens("tokens", part) for part in parts)
    options = {"labels": labels, "loss_mask": counted, "packed_seq_params": packing}
    return model(tokens, positions, mask, **options), functools.partial(pretrain._loss, counted)


def packed(documents):
    from megatron.core.packed_seq_params import PackedSeqParams

    real, padded = torch.tensor([(0, 0), *documents]).cumsum(0).T.contiguous().to(device()).int()
    padded = None if torch.equal(real, padded) else padded
    longest = max(slots for _, slots in documents)
    return PackedSeqParams("thd", real, real, padded, padded, longest, longest)
