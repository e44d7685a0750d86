"""Jobs for the options that keep fewer activations, which must change no bit."""

import gc

import torch

from tests.support import specs
from tests.support.checkpoints import Resumable, assert_same
from tests.support.optimizers import fresh

TE = specs.MODELS["llama"].but(spec="te", dtype=torch.bfloat16, distributed_optimizer=True)
TE = specs.configured(TE, gradient_accumulation_fusion=True)
GROUPED = specs.configured(specs.MODELS["moe"].but(spec="te"), moe_grouped_gemm=True)


class Trainer(Resumable, specs.Trainer):
    def __init__(self, job):
        from megatron.core import pipeline_parallel

        # One process holds one plan of what to offload.
        if offloading := getattr(pipeline_parallel, "fine_grained_activation_offload", None):
            offloading.PipelineOffloadManager.OFFLOAD_MGR = None
        super().__init__(job)
        del self.weights  # The folder that `specs.Trainer` starts from hides the method.


def outcome(job, trainer=Trainer):
    """The losses, and the last gradients and weights."""
    run = fresh(job, trainer)
    trained = [(n, p) for n, p in run.gpt.named_parameters() if p.requires_grad]
    return {
        **run.run(job.steps),
        "gradients": {name: p.main_grad.to("cpu", copy=True) for name, p in trained},
        "weights": run.weights(),
    }


def change_nothing(cases, trainer=Trainer):
    """Each case is a job and the settings to add. Return the outcomes with them."""
    found = []
    for index, (job, settings) in enumerate(cases):
        found.append(outcome(specs.configured(job, **settings), trainer))
        assert_same(found[-1], outcome(job, trainer), (index,))
    return found


def peak_of_passes(job):
    """Bytes above rest, once the first step has shown what to offload."""
    from npu_adapter import emulator

    run = fresh(job, Trainer)
    run.run(1)
    gc.collect()
    emulator.reset_usage()
    resting = emulator.usage().peak_memory
    run.forward_backward()
    return emulator.usage().peak_memory - resting


def resumes_exactly(job, folder):
    run = fresh(job, Trainer)
    run.run(2)
    run.save(folder)
    straight = run.run(2), run.state()
    run = fresh(job, Trainer)
    run.load(folder)
    assert_same((run.run(2), run.state()), straight)
