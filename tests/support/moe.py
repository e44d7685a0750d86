"""Mixture-of-experts jobs, and the stock reference for them."""

import torch

from tests.support import stock_mends
from tests.support.gpt import Job, train
from tests.support.ranks import on_reference, shared_reference

EXPERTS = {
    "num_moe_experts": 4,
    "moe_ffn_hidden_size": 16,
    "moe_router_topk": 2,
    "moe_token_dispatcher_type": "alltoall",
    "moe_router_load_balancing_type": "none",
}


def moe_job(dtype=torch.float32, spec="local", **config):
    return Job(steps=3, dtype=dtype, spec=spec, config={**EXPERTS, **config})


def train_stock(job):
    stock_mends.let_the_router_run()
    return train(job)


@shared_reference
def stock_run(dtype=torch.float32, **config):
    """One rank, and one matmul for each expert."""
    return on_reference(train_stock, moe_job(dtype, **config))[0]


def operators_of(function, *args):
    """Return a call's result, and the names of the operators that it ran."""
    with torch.autograd.profiler.profile() as profile:
        result = function(*args)
    return result, {event.name() for event in profile.kineto_results.events()}
