"""Options that patches declare as data."""

import functools

import pytest

from npu_adapter.mcore.options.declarations import CheckConfig, Flag, Refusal, SpeedOnly
from npu_adapter.patching.catalogue import built_in_patches
from tests.support import gpt
from tests.support.arguments import validate
from tests.support.ranks import RankFailure, on_npu

SEEN = []


def note_size(config):
    SEEN.append(getattr(config, "user_size", None))


def declare(name, *options, **fields):
    import npu_adapter

    npu_adapter.register(npu_adapter.Patch(name, "A test.", options=options, **fields))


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


def with_and_without(**config):
    import npu_adapter

    refused = Refusal("moe_router_pre_softmax")
    replaced = SpeedOnly("cpu_offloading_weights", "no", resets={"moe_router_topk": 2})
    declare("user_base", Flag("--user-base"))
    size = Flag("--user-size", type=int, default=1)
    declare("user_top", size, when_off=[refused, replaced], needs=["user_base"])
    on = gpt.transformer_config(gpt.Job(config=config))
    assert vars(on).items() >= config.items()
    npu_adapter.undo("user_base")
    off = gpt.transformer_config(gpt.Job(config=config))
    return off.cpu_offloading_weights, off.moe_router_topk


@pytest.mark.parametrize("config", [{"moe_router_pre_softmax": True}, {"user_size": 2}], ids=str)
def test_the_flags_of_a_patch_that_is_off_are_refused_by_the_switch(config):
    cause = r"=(True|2)\): it needs the patch user_top, which is off \(needs the patch user_base"
    with pytest.raises(RankFailure, match=cause):
        on_npu(functools.partial(with_and_without, **config))


def test_an_option_for_speed_is_replaced_only_while_its_patch_is_off():
    config = {"cpu_offloading_weights": True, "moe_router_topk": 3, "user_size": 1}
    assert on_npu(functools.partial(with_and_without, **config)) == [(False, 2)]


def wrappers_of_the_config_check():
    from megatron.core.transformer import TransformerConfig

    import npu_adapter

    path = "megatron.core.transformer.transformer_config:TransformerConfig.__post_init__"
    stock = npu_adapter.original(path)
    wraps_once = TransformerConfig.__post_init__.__wrapped__ is stock
    for patch in built_in_patches():
        if patch.options:
            npu_adapter.undo(patch.name)
    return wraps_once, TransformerConfig.__post_init__ is stock


def test_all_patches_share_one_hook_which_goes_with_the_last_of_them():
    only_at_start = [patch.name for patch in built_in_patches() if patch.options and patch.rewrites]
    assert on_npu(wrappers_of_the_config_check, disable=only_at_start, init=False) == [(True, True)]
