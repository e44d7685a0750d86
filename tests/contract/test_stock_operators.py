"""The emulator runs any stock operator. The wheel moves one that it lacks to the CPU and back."""

import contextlib
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.support.gpt import Job, Trainer
from tests.support.ranks import on_npu

DENSE = Job(dtype=torch.bfloat16, dropout=0.1, distributed_optimizer=True, spec="te")
EXPERTS = {"num_moe_experts": 4, "moe_grouped_gemm": True, "moe_token_dispatcher_type": "alltoall"}
JOBS = {
    "llama": DENSE,
    "gpt in fp16": DENSE.but(llama=False, spec="local", dtype=torch.float16),
    "experts": DENSE.but(config={**EXPERTS, "moe_aux_loss_coeff": 0.01}),
}


def operators_of(job):
    seen = set()

    class Listener(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            results = op(*args, **(kwargs or {}))
            tensors = [t for t in tree_leaves((args, results)) if isinstance(t, torch.Tensor)]
            if op.namespace == "aten" and any(tensor.is_npu for tensor in tensors):
                seen.add(op.name())
            return results

    trainer = Trainer(job)
    # The kernel guard hides its own operators from modes, and they too must be on the device.
    with Listener(), mock.patch("npu_adapter.torch_compat.without_modes", contextlib.nullcontext):
        trainer.run(1)
    return sorted(seen)


def without_kernel(names):
    has = torch._C._dispatch_has_kernel_for_dispatch_key

    def served(name):
        keys = ("PrivateUse1", "CompositeExplicitAutograd", "CompositeImplicitAutograd")
        if any(has(name, key) for key in keys):
            return True
        # These allocate a result and call the operator's out= form, unless they are mere copies.
        family = torch._C._jit_get_schemas_for_operator(name.partition(".")[0].removesuffix("_"))
        forms = [f"{schema.name}.{schema.overload_name}" for schema in family if schema.is_mutable]
        return has(name, "CompositeExplicitAutogradNonFunctional") and (
            not has(name, "CPU") or any(has(form, "PrivateUse1") for form in forms)
        )

    return [name for name in names if not served(name)]


@pytest.mark.parametrize("name", JOBS)
def test_a_training_step_stays_on_the_device(name, wheel):
    [used] = on_npu(operators_of, JOBS[name])
    assert {"aten::mm", "aten::embedding_dense_backward"} & set(used)
    assert wheel.ask(without_kernel, [*used, "aten::digamma"]) == ["aten::digamma"]
