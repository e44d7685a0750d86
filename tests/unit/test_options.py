"""Options that patches declare as data."""

import pytest

from npu_adapter.mcore.options.declarations import (
    Accepts,
    CheckConfig,
    Flag,
    Lifts,
    Refusal,
    SpeedOnly,
)
from tests.support import gpt
from tests.support.arguments import validate
from tests.support.ranks import on_npu

SEEN = []


def note_size(config):
    SEEN.append(getattr(config, "user_size", None))


def declare(name, *options):
    import npu_adapter

    npu_adapter.register(npu_adapter.Patch(name, "A test.", options=options))


def with_a_flag_of_the_scripts(parser):
    parser.add_argument("--user-name", default="the script's")
    return parser


def config_from(words):
    size = Flag("--user-size", type=int, default=1)
    declare("user_sizes", size, CheckConfig(f"{__name__}:note_size"))
    declare("user_names", Flag("--user-name", default="the patch's"))
    from megatron.training import arguments

    args = validate(words, with_a_flag_of_the_scripts)
    config = arguments.core_transformer_config_from_args(args)
    return config.user_size, config.user_name, SEEN[-1]


def test_the_flags_of_two_patches_reach_the_config_and_a_scripts_own_definition_wins():
    results = on_npu(config_from, "--user-size 4", init=False, training=True)
    assert results == [(4, "the script's", 4)]


def with_keywords():
    from megatron.core.transformer import MLATransformerConfig, TransformerConfig

    declare("user_sizes", Flag("--user-size", type=int), CheckConfig(f"{__name__}:note_size"))
    sizes = {"num_layers": 1, "hidden_size": 8, "num_attention_heads": 2}
    TransformerConfig(**sizes, user_size=2)
    MLATransformerConfig(**sizes, user_size=3)
    return SEEN


def test_a_flag_is_a_keyword_of_the_config_too():
    assert on_npu(with_keywords, init=False) == [[2, 3]]


def refused_and_lifted():
    import npu_adapter

    job = gpt.Job(config={"cpu_offloading_weights": True})
    declare("user_refuses", Refusal("cpu_offloading_weights", "it is a test"))
    declare("user_lifts_another", Lifts("cpu_offloading_weights"), Accepts("fp16"))
    declare("user_lifts", Lifts("cpu_offloading_weights", of="user_refuses"), Accepts("fp16"))
    assert gpt.transformer_config(job).cpu_offloading_weights
    npu_adapter.undo("user_lifts")
    with pytest.raises(npu_adapter.UnsupportedError) as caught:
        gpt.transformer_config(job)
    return str(caught.value)


def test_a_refusal_is_lifted_only_while_the_lifting_patch_is_on():
    (message,) = on_npu(refused_and_lifted)
    assert "--cpu-offloading-weights (cpu_offloading_weights=True): it is a test." in message


def replaced_and_lifted():
    job = gpt.Job(config={"cpu_offloading_weights": True, "moe_router_topk": 3})
    declare("user_slow", SpeedOnly("cpu_offloading_weights", "no", resets={"moe_router_topk": 2}))
    replaced = gpt.transformer_config(job)
    declare("user_lifts", Lifts("cpu_offloading_weights", of="user_slow"), Accepts("fp16"))
    return [
        (c.cpu_offloading_weights, c.moe_router_topk)
        for c in (replaced, gpt.transformer_config(job))
    ]


def test_a_lifted_speed_only_option_keeps_its_value_and_those_that_tune_it():
    assert on_npu(replaced_and_lifted) == [[(False, 2), (True, 3)]]


def wrappers_of_the_config_check():
    from megatron.core.transformer import TransformerConfig

    import npu_adapter
    from npu_adapter.patching.catalogue import built_in_patches

    path = "megatron.core.transformer.transformer_config:TransformerConfig.__post_init__"
    stock = npu_adapter.original(path)
    wraps_once = TransformerConfig.__post_init__.__wrapped__ is stock
    for patch in sorted(built_in_patches(), key=lambda patch: not patch.needs):
        if patch.options:
            npu_adapter.undo(patch.name)
    return wraps_once, TransformerConfig.__post_init__ is stock


def test_all_patches_share_one_hook_which_goes_with_the_last_of_them():
    assert on_npu(wrappers_of_the_config_check, init=False) == [(True, True)]
