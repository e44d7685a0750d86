"""Reference: the uninterrupted run of a model whose experts are put back in the earlier order,
and that of stock Megatron's sequential experts."""

from unittest import mock

import pytest
import torch

from tests.support import checkpoints, gpt, stock_mends
from tests.support.checkpoints import Resumable, assert_same, failure_of
from tests.support.ranks import on_npu, on_reference
from tests.support.runs import assert_same_run

# Before that, Megatron refuses experts with biases.
pytestmark = pytest.mark.megatron(since="0.15")

# No size is a multiple of 64, so the padding between parameters differs between the orders.
EXPERTS = {
    "num_layers": 1,
    "num_moe_experts": 4,
    "moe_ffn_hidden_size": 9,
    "moe_grouped_gemm": True,
    "moe_token_dispatcher_type": "alltoall",
    "moe_router_load_balancing_type": "none",
    "add_bias_linear": True,
}
JOB = gpt.Job(spec="te", batch=2, sequence=8, config=EXPERTS)
SHARDED = JOB.but(distributed_optimizer=True)
BUCKETS = {"overlap_grad_reduce": True, "bucket_size": 1000}


class Run(Resumable):
    """Many runs share one process. `earlier` registers all weights before the biases."""

    def __init__(self, job, earlier=False):
        from megatron.core import parallel_state

        self.earlier = earlier
        parallel_state.destroy_model_parallel()
        super().__init__(job)

    def build_gpt(self):
        from megatron.core.extensions.transformer_engine import TEGroupedLinear

        model = super().build_gpt()
        for module in model.modules() if self.earlier else ():
            if isinstance(module, TEGroupedLinear):
                for name in [name for name in module._parameters if name.startswith("bias")]:
                    module._parameters[name] = module._parameters.pop(name)
                for parameter in module.parameters():
                    del parameter.grouped_index
        return model

    def build_optimizer(self):
        from megatron.core import optimizer

        if self.job.distributed_optimizer:
            return super().build_optimizer()
        # One group for weights and biases, as when biases are decayed too.
        stock = optimizer._get_param_groups

        def one_group(*args, **kwargs):
            first, *_ = stock(*args, **kwargs)
            return [{**first, "params": list(self.gpt.parameters())}]

        with mock.patch.object(optimizer, "_get_param_groups", one_group):
            return super().build_optimizer()

    def moments(self):
        """Every parameter's whole state, by name, whichever rank holds which part of it."""
        found = {}
        for member in checkpoints.members(self.optimizer):
            for name, param in self.gpt.named_parameters():
                if not self.job.distributed_optimizer:
                    master = getattr(param, "main_param", param)
                    state = {"param": master, **member.optimizer.state[master]}
                    span = slice(0, param.numel())
                elif param in member.model_param_group_index_map:
                    state = member._get_main_param_and_optimizer_states(param)
                    own = member._get_model_param_range_map(param)["param"]
                    span = slice(own.start, own.end)
                else:
                    continue
                rows = [state[key].detach().flatten() for key in ("param", "exp_avg", "exp_avg_sq")]
                found[name] = torch.zeros(3, param.numel())
                found[name][:, span] = torch.stack(rows).cpu()
        return found


def resumed(cases, folder):
    results = []
    for index, (job, sharding, earlier) in enumerate(cases):
        first = Run(job, earlier)
        first.run(2)
        first.save(f"{folder}/{index}", sharding)
        expected = first.moments(), first.run(2)
        second = Run(job)
        second.load(f"{folder}/{index}", sharding)
        results.append(((second.moments(), second.run(2)), expected))
    return results


def whole(ranks, case, side):
    total = {}
    for rank in ranks:
        for name, part in rank[case][side][0].items():
            total[name] = total.get(name, 0) + part
    return total


def check(cases, folder, world):
    ranks = on_npu(resumed, cases, str(folder), world=world, deterministic=True)
    for case, ((_, found), (_, expected)) in enumerate(ranks[0]):
        assert_same(whole(ranks, case, 0), whole(ranks, case, 1), (cases[case][1:],))
        assert found["losses"][0] == expected["losses"][0]
        # The gradient's norm is summed in the order of the parameters.
        for name in found:
            assert found[name] == pytest.approx(expected[name], rel=1e-6), cases[case][1:]
    return ranks


def last_steps_of_stock():
    stock_mends.let_the_router_run()
    trainer = gpt.Trainer(SHARDED.but(spec="local", config={**EXPERTS, "moe_grouped_gemm": False}))
    stock_mends.let_experts_add_their_bias(trainer.gpt)
    trainer.run(2)
    return trainer.run(2)


@pytest.mark.feature("Resume from the earlier order of experts' biases")
def test_the_formats_that_go_by_position_resume(tmp_path):
    cases = [(SHARDED, checkpoints.BY_BUCKET, True), (SHARDED, "torch", True)]
    cases += [(JOB.but(dtype=torch.bfloat16), "torch", True)]
    ranks = check(cases, tmp_path, 1)
    assert "is reordered" in ranks.output
    (stock,) = on_reference(last_steps_of_stock)
    for (_, run), _ in ranks[0][:2]:
        assert_same_run(run, stock)


@pytest.mark.slow
def test_the_other_formats_resume(tmp_path):
    cases = [(SHARDED, f, True) for f in checkpoints.FORMATS if f != checkpoints.BY_BUCKET]
    check([*cases, (JOB, "torch", True)], tmp_path, 1)


@pytest.mark.slow
def test_both_orders_resume_with_buckets_on_two_ranks(tmp_path):
    job = SHARDED.but(ddp=BUCKETS, dtype=torch.bfloat16)
    cases = [(job, f, earlier) for f in (checkpoints.BY_BUCKET, "torch") for earlier in (1, 0)]
    check(cases, tmp_path, 2)


@pytest.mark.slow
def test_it_resumes_with_expert_parallelism(tmp_path):
    job = SHARDED.but(config={**EXPERTS, "expert_model_parallel_size": 2}, ddp=BUCKETS)
    check([(job, sharding, True) for sharding in (checkpoints.BY_BUCKET, "torch")], tmp_path, 2)


def without_the_weights(folder):
    first = Run(SHARDED, earlier=True)
    first.run(1)
    first.save(folder, "torch")
    second = Run(SHARDED)
    second.run(2)
    before = second.state()
    error = failure_of(second.optimizer.load_parameter_state, second.gathered_file(folder))
    return error, before, second.state()


def test_a_state_whose_order_cannot_be_told_is_refused_on_every_rank(tmp_path):
    for error, before, after in on_npu(without_the_weights, str(tmp_path), world=2):
        assert "Load the same checkpoint's weights first" in error
        assert_same(after, before)


@pytest.mark.slow
def test_off_the_earlier_order_is_not_resumed(tmp_path):
    case = JOB, "torch", True
    with pytest.raises(Exception, match="Cannot load the optimizer's state"):
        on_npu(checkpoints.without, "expert_order", resumed, [case], str(tmp_path))
