"""A patch's flags stay with a config through every kind of copy."""

import copy
import dataclasses
import inspect
import pickle

from tests.support.ranks import on_npu

SIZES = {"num_layers": 2, "hidden_size": 32, "num_attention_heads": 4}
FLAGS = {"recompute_norm": True, "swap_optimizer_times": 4, "tp_2d": True, "tp_x": 2, "tp_y": 1}


def copy_in_every_way():
    from megatron.core.transformer import MLATransformerConfig, TransformerConfig

    @dataclasses.dataclass
    class Provider(TransformerConfig):
        vocabulary: int = 8

    for kind in Provider, TransformerConfig, MLATransformerConfig:
        flags = {"recompute_norm": True} if kind is MLATransformerConfig else FLAGS
        config = kind(**SIZES, tensor_model_parallel_size=2, **flags)
        config.swap_optimizer = True
        copies = [dataclasses.replace(config, num_layers=4), copy.copy(config)]
        copies += [copy.deepcopy(config), kind(**dataclasses.asdict(config))]
        copies += [] if kind is Provider else [pickle.loads(pickle.dumps(config))]
        for copied in copies:
            assert vars(copied).items() >= {**flags, "swap_optimizer": True}.items()
        assert not dataclasses.replace(config, recompute_norm=False).recompute_norm
        # Stock Megatron can read a config that has no flags.
        stock = [field.name for field in dataclasses.fields(kind)]
        assert list(dataclasses.asdict(kind(**SIZES))) == stock and not FLAGS.keys() & stock
        assert "num_layers" in inspect.signature(kind).parameters


def test_every_copy_has_the_flags_and_no_class_has():
    on_npu(copy_in_every_way)
