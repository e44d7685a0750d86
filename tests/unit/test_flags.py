from npu_adapter.flags import Flag, flag_targets
from tests.support.arguments import validate
from tests.support.ranks import on_npu


def with_a_flag_of_the_scripts(parser):
    parser.add_argument("--user-name", default="the script's")
    return parser


def config_from(words):
    import npu_adapter

    seen = []
    sizes = flag_targets(
        Flag("--user-size", type=int, default=1), then=lambda config: seen.append(config.user_size)
    )
    names = flag_targets(Flag("--user-name", default="the patch's"))
    npu_adapter.register(npu_adapter.Patch("user_sizes", "A test.", sizes))
    npu_adapter.register(npu_adapter.Patch("user_names", "A test.", names))
    from megatron.training import arguments

    args = validate(words, with_a_flag_of_the_scripts)
    config = arguments.core_transformer_config_from_args(args)
    return config.user_size, config.user_name, seen


def test_the_flags_of_two_patches_reach_the_config_and_a_scripts_own_definition_wins():
    results = on_npu(config_from, "--user-size 4", init=False, training=True)
    assert results == [(4, "the script's", [4])]
