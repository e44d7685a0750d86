"""Ways to save and load `gpt.Trainer`, and views of its state that depend on no layout."""

from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from tests.support.gpt import Job, Trainer
from tests.support.rank import on_npu_side
from tests.support.ranks import RankFailure, on_npu
from tests.support.releases import installed_version, release_of

#: Each sharding format of the distributed optimizer, with the releases that can write it.
#: No release can write fully_sharded_bucket_space once a bucket holds two parameters.
SHARDINGS = {
    "dp_zero_gather_scatter": ((0, 12), (0, 99)),
    "dp_reshardable": ((0, 15), (0, 99)),
    "fully_reshardable": ((0, 15), (0, 99)),
    "fully_sharded_model_space": ((0, 12), (0, 15)),
}


RELEASE = release_of(installed_version())
FORMATS = [name for name, (first, last) in SHARDINGS.items() if first <= RELEASE <= last]
#: The format that follows the gradient buckets, and the one that follows the model.
BY_BUCKET = "dp_reshardable" if RELEASE >= (0, 15) else "dp_zero_gather_scatter"
BY_MODEL = "fully_reshardable" if RELEASE >= (0, 15) else "fully_sharded_model_space"
#: Later releases have no asynchronous writer of their own.
HAS_OWN_WRITER = RELEASE <= (0, 19)
#: OptimizerConfig's keywords for keeping half of the state on the host, as megatron.training does.
OFFLOAD = {
    "optimizer_cpu_offload": True,
    "optimizer_offload_fraction": 0.5,
    "use_precision_aware_optimizer": True,
}


def members(optimizer):
    return getattr(optimizer, "chained_optimizers", [optimizer])


def optimizer_state(optimizer):
    """This rank's main weights, moments, steps, group settings and loss scale, as copies."""
    state = {}
    for m, member in enumerate(members(optimizer)):
        inner = member.optimizer
        for g, group in enumerate(inner.param_groups):
            state[m, g] = {key: group.get(key) for key in ("lr", "max_lr", "weight_decay")}
            for p, param in enumerate(group["params"]):
                tensors = {"param": param, **inner.state.get(param, {})}
                state[m, g, p] = {k: v.detach().to("cpu", copy=True) for k, v in tensors.items()}
        if scaler := getattr(member, "grad_scaler", None):
            state[m, "scaler"] = {k: float(v) for k, v in scaler.state_dict().items()}
    return state


def steps_in(state):
    return {int(entry["step"]) for entry in state.values() if "step" in entry}


def assert_same(found, expected, path=()):
    """Bit for bit, through dicts and lists."""
    if isinstance(expected, dict):
        assert found.keys() == expected.keys(), path
        for key in expected:
            assert_same(found[key], expected[key], (*path, key))
    elif isinstance(expected, list | tuple):
        assert len(found) == len(expected), path
        for index, pair in enumerate(zip(found, expected, strict=True)):
            assert_same(*pair, (*path, index))
    elif isinstance(expected, torch.Tensor):
        assert found.dtype == expected.dtype and torch.equal(found.cpu(), expected.cpu()), path
    else:
        assert found == expected, path


def flip_a_bit(file, at=None):
    """By default in the middle. A second call undoes it."""
    content = bytearray(file.read_bytes())
    content[len(content) // 2 if at is None else at] ^= 1
    file.write_bytes(content)


def failure_of(function, *args):
    """Like `error_of`, but torch's CheckpointException is no Exception."""
    try:
        function(*args)
    except BaseException as error:
        return f"{type(error).__name__}: {error}"
    return None


def failed_save(cause, function, *args):
    """Run a save on two ranks, and see that it fails with the cause and leaves no rank waiting.

    Up to 0.13 only the rank with the fault raises. Its exit ends the other, but test ranks linger.
    """
    tells_all = RELEASE >= (0, 14)
    with pytest.raises(RankFailure, match=cause) as failure:
        on_npu(function, *args, world=2, grace=60 if tells_all else 1)
    assert all(failure.value.errors)
    assert not (tells_all and "stopped after another rank" in str(failure.value))


def async_queue(persistent=False):
    try:
        from megatron.core.dist_checkpointing.strategies.async_utils import AsyncCallsQueue
    except ModuleNotFoundError:
        from npu_adapter.mcore.saving.async_calls import AsyncCallsQueue

    return AsyncCallsQueue(persistent=persistent)


def configure(**settings):
    """Change options of a running `pretrain()`. From 0.21 it reads them from a config."""
    from megatron.training import checkpointing, get_args

    vars(get_args()).update(settings)
    if release_of(installed_version(training=True)) >= (0, 21):
        vars(checkpointing.get_run_config().checkpoint).update(settings)


def resume_in_place(model, optimizer, scheduler):
    """Megatron's `load_checkpoint`. From 0.20 it loads the optimizer only if asked."""
    from megatron.training import checkpointing

    is_asked = release_of(installed_version(training=True)) >= (0, 20)
    options = {"restore_training_state": True} if is_asked else {}
    return checkpointing.load_checkpoint(model, optimizer, scheduler, **options)


def give_stock_its_old_libraries():
    """The reference gets back what NumPy and torch offered when its release was made."""
    import numpy
    from torch.distributed.checkpoint import filesystem

    numpy.product = numpy.prod
    if RELEASE == (0, 12) and hasattr(filesystem, "SerializationFormat"):
        from megatron.core.dist_checkpointing.strategies import filesystem_async

        torch_save = filesystem.SerializationFormat.TORCH_SAVE
        filesystem_async._write_item = lambda *args: filesystem._write_item(*args, torch_save)


class Resumable(Trainer):
    """Adds the sharding "torch": Megatron's older format, with one file for each rank."""

    def __init__(self, job):
        if not on_npu_side():
            give_stock_its_old_libraries()
        super().__init__(job)

    def weights(self):
        return {name: p.detach().to("cpu", copy=True) for name, p in self.gpt.named_parameters()}

    def state(self):
        if self.ddp_config.overlap_param_gather:
            self.model.start_param_sync(force_sync=True)
        return {"weights": self.weights(), "optimizer": optimizer_state(self.optimizer)}

    def save(self, folder, sharding=None, **options):
        if sharding != "torch":
            return super().save(folder, sharding, **options)
        from megatron.core.tensor_parallel import get_cuda_rng_tracker, random

        Path(folder).mkdir(parents=True, exist_ok=True)
        state = {
            "model": self.gpt.state_dict(),
            "optimizer": self.optimizer.state_dict(),
            "rng": (random._get_cuda_rng_state(), get_cuda_rng_tracker().get_states()),
            "step": self.step,
        }
        torch.save(state, Path(folder, f"rank{dist.get_rank()}.pt"))
        if self.job.distributed_optimizer:
            self.optimizer.save_parameter_state(self.gathered_file(folder))
        return dist.barrier()

    def load(self, folder, sharding=None):
        if sharding != "torch":
            return super().load(folder, sharding)
        from megatron.core.tensor_parallel import get_cuda_rng_tracker, random

        state = torch.load(Path(folder, f"rank{dist.get_rank()}.pt"), map_location="cpu")
        self.gpt.load_state_dict(state["model"])
        self.optimizer.load_state_dict(state["optimizer"])
        if self.job.distributed_optimizer:
            self.optimizer.load_parameter_state(self.gathered_file(folder))
        if self.job.dropout:
            random._set_cuda_rng_state(state["rng"][0])
            get_cuda_rng_tracker().set_states(state["rng"][1])
        self.step = state["step"]
        return None

    def gathered_file(self, folder):
        from megatron.core import parallel_state

        tp = parallel_state.get_tensor_model_parallel_rank()
        pp = parallel_state.get_pipeline_model_parallel_rank()
        ep = parallel_state.get_expert_model_parallel_rank()
        return str(Path(folder, f"distrib_optim_{tp}_{pp}_{ep}.pt"))


def save_midway(job, folder, sharding=None, before=3, after=2, trainer=Resumable):
    """Train, save, and train on as the uninterrupted run. Return what a resume must repeat."""
    run = trainer(job)
    for _ in range(before):
        run.train_step()
    run.save(folder, sharding)
    return carry_on(run, after)


def resume(job, folder, sharding=None, after=2, trainer=Resumable):
    run = trainer(job)
    run.load(folder, sharding)
    return carry_on(run, after)


def carry_on(run, steps):
    return {"start": run.state(), **run.run(steps), "end": run.state()}


def train_during_a_save(folder):
    """Return the state after loading, and the one that the save began with."""
    run = Resumable(Job(batch=1))
    run.run(1)
    saved, request = run.state(), run.save(folder, async_sharded_save=True)
    run.run(1)
    saves = async_queue()
    saves.schedule_async_request(request)
    saves.close()
    run.load(folder)
    return run.state(), saved


def without(patch, function, *args):
    """Undoing a patch leaves what disabling it does, and spares a fresh import of Megatron."""
    import npu_adapter

    npu_adapter.undo(patch)
    return function(*args)


class GroupCountingAdam(torch.optim.AdamW):
    """AdamW with FusedAdam's bookkeeping: an int step in each group, and none in the state."""

    __setstate__ = torch.optim.Optimizer.__setstate__

    @torch.no_grad()
    def step(self, closure=None):
        for group in filter(lambda group: group["params"], self.param_groups):
            step = group["step"] = group.get("step", 0) + 1
            assert type(step) is int and group["bias_correction"]
            first, second = group["betas"]
            for param in group["params"]:
                state = self.state[param]
                mean = state.setdefault("exp_avg", torch.zeros_like(param))
                square = state.setdefault("exp_avg_sq", torch.zeros_like(param))
                mean.lerp_(param.grad, 1 - first)
                square.lerp_(param.grad**2, 1 - second)
                spread = (square / (1 - second**step)).sqrt() + group["eps"]
                param.mul_(1 - group["lr"] * group["weight_decay"])
                param.sub_(group["lr"] / (1 - first**step) * mean / spread)


class OnGpuCluster(Resumable):
    """For the reference: stock Megatron takes the branches that it takes with Apex installed.

    Without Apex it cannot resume. Where the reference has the real thing, that is used.
    """

    def build_optimizer(self):
        from megatron.core.optimizer import distrib_optimizer

        optimizer = super().build_optimizer()
        if distrib_optimizer.HAVE_APEX_OR_TE:
            return optimizer
        distrib_optimizer.HAVE_APEX_OR_TE = distrib_optimizer.USING_APEX_OPTIMIZER = True
        for member in members(optimizer):
            member.optimizer.__class__ = GroupCountingAdam
            for group in member.optimizer.param_groups:
                for key in ("amsgrad", "maximize", "foreach", "capturable", "fused"):
                    del group[key]
                group["bias_correction"] = True
        return optimizer

    def load(self, folder, sharding=None):
        # Stock Megatron copies into fp32 parameters without detaching them.
        with torch.no_grad():
            super().load(folder, sharding)
