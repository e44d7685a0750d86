"""Megatron's own parser and checks, for use inside a rank with `training=True`."""

import sys

_MODEL = (
    "--num-layers 1 --hidden-size 16 --num-attention-heads 2 --micro-batch-size 1 --seq-length 8 "
    "--max-position-embeddings 8 --no-rope-fusion"
)


def parse(flags="", extra_args_provider=None):
    from megatron.training import arguments

    sys.argv[1:] = f"{_MODEL} {flags}".split()
    return arguments.parse_args(extra_args_provider)


def validate(flags="", extra_args_provider=None):
    from megatron.training import arguments

    return arguments.validate_args(parse(flags, extra_args_provider))
