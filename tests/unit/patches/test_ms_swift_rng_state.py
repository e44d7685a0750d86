"""ms-swift's random state, in a miniature. tests/frameworks runs the real one."""

import pytest
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

from tests.support import miniature
from tests.support.gpt import start_megatron
from tests.support.ranks import on_npu

pytestmark = pytest.mark.megatron(since="0.16")


SWIFT = {
    "swift/megatron/__init__.py": "",
    "swift/megatron/utils/megatron_fsdp_checkpoint.py": """
        import torch.distributed.checkpoint as dcp
        def load_checkpoint(args, state_dict, model, checkpoint_dir):
            dcp.load(state_dict, checkpoint_id=checkpoint_dir)
            return state_dict
    """,
    "swift/megatron/utils/megatron_lm_utils.py": """
        import torch.distributed as dist
        from megatron.core import dist_checkpointing
        def _get_rng_state(fsdp_dtensor=False, data_parallel_random_init=False):
            states, rank = [{"drawn_by": dist.get_rank()}], dist.get_rank()
            if fsdp_dtensor:
                return {"(0, 0)": states}
            return dist_checkpointing.mapping.ShardedObject("rng", states, (1,), (0,), rank)
        def load_mcore_checkpoint(args, ddp_models):
            return dist_checkpointing.load({"rng_state": _get_rng_state()}, args)["rng_state"][0]
    """,
}


def resumed(folder):
    miniature.install_for("ms_swift_rng_state", folder / str(dist.get_rank()), SWIFT)
    start_megatron()
    from megatron.core import dist_checkpointing
    from swift.megatron.utils import megatron_lm_utils as swift

    states = []
    for name, get in [("new", swift._get_rng_state), ("old", swift._get_rng_state.__wrapped__)]:
        dist_checkpointing.save({"rng_state": get()}, str(folder / name))
        states.append(swift.load_mcore_checkpoint(str(folder / name), None)["drawn_by"])
    return states, resumed_under_fsdp(folder, swift._get_rng_state)


def resumed_under_fsdp(folder, get):
    from swift.megatron.utils.megatron_fsdp_checkpoint import load_checkpoint

    states = []
    for name, saved in [("fsdp", get(True)), ("old_fsdp", {"(0, 0)": [{"drawn_by": 7}]})]:
        dcp.save({"rng_state": saved}, checkpoint_id=folder / name)
        empty = {key: None if key != "(0, 0)" else [{"drawn_by": None}] for key in get(True)}
        loaded = load_checkpoint(None, {"rng_state": empty}, None, folder / name)
        states.append(loaded["rng_state"]["(0, 0)"][0]["drawn_by"])
    return states


def test_each_rank_resumes_from_its_own_state_and_an_older_checkpoint_loads(tmp_path):
    for name in ("new", "old"):
        (tmp_path / name).mkdir()
    assert on_npu(resumed, tmp_path, world=2) == [([rank, 0], [rank, 7]) for rank in (0, 1)]
