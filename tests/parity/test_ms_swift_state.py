"""ms-swift's random state and its cast, in a miniature. tests/frameworks runs the real one.

Reference: what each rank held before.
"""

import pytest
import torch
import torch.distributed as dist

from tests.support import miniature
from tests.support.gpt import start_megatron
from tests.support.ranks import on_npu

pytestmark = pytest.mark.megatron(since="0.16")

SWIFT = {
    "swift/megatron/__init__.py": "",
    "swift/megatron/utils/megatron_lm_utils.py": """
        import torch.distributed as dist
        from megatron.core import dist_checkpointing
        def _get_rng_state(fsdp_dtensor=False, data_parallel_random_init=False):
            states, rank = [{"drawn_by": dist.get_rank()}], dist.get_rank()
            return dist_checkpointing.mapping.ShardedObject("rng", states, (1,), (0,), rank)
        def load_mcore_checkpoint(args, ddp_models):
            return dist_checkpointing.load({"rng_state": _get_rng_state()}, args)["rng_state"][0]
        def wrap_model(args, models):
            return [model.bfloat16() for model in models]
    """,
}


def resumed(folder):
    miniature.install_for("ms_swift_state", folder / str(dist.get_rank()), SWIFT)
    start_megatron()
    from megatron.core import dist_checkpointing
    from swift.megatron.utils import megatron_lm_utils as swift

    states = []
    for name, get in [("new", swift._get_rng_state), ("old", swift._get_rng_state.__wrapped__)]:
        dist_checkpointing.save({"rng_state": get()}, str(folder / name))
        states.append(swift.load_mcore_checkpoint(str(folder / name), None)["drawn_by"])
    router = torch.nn.Module()
    router.register_buffer("expert_bias", torch.tensor(32.0625, device="npu"))
    return states, swift.wrap_model(None, [router])[0].expert_bias.item()


def test_each_rank_resumes_from_its_own_state_and_an_older_checkpoint_loads(tmp_path):
    for name in ("new", "old"):
        (tmp_path / name).mkdir()
    assert on_npu(resumed, tmp_path, world=2) == [([0, 0], 32.0625), ([1, 0], 32.0625)]
