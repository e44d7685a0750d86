"""What the ranks do with Megatron-Bridge. Its import is slow, so one call does every case."""

import warnings
import zlib

import torch
import torch.distributed as dist

TOKENS = torch.randint(384, (4, 17), generator=torch.Generator().manual_seed(0))
STEPS, RATE, RANK, ALPHA = 3, 0.5, 8, 16

TP = {"tensor_model_parallel_size": 2, "sequence_parallel": True}
EP = {"expert_model_parallel_size": 2, "expert_tensor_parallel_size": 1}
LAYOUTS = {"one": {}, "tp": TP, "ep": EP, "tp_ep": {**TP, **EP}}
LAYOUTS["overlapped"] = {**TP, "tp_comm_overlap": True}


def run(cases):
    """`cases` maps a name to a function of this module and its arguments."""
    with warnings.catch_warnings(record=True) as caught:
        import megatron.bridge.training.utils.train_utils  # noqa: F401
    results = {name: job(*arguments) for name, (job, *arguments) in cases.items()}
    return {**results, "warnings": [f"{w.filename}: {w.message}" for w in caught]}


def build(folder, layout, dtype, peft=None, **settings):
    from megatron.bridge import AutoBridge
    from megatron.core import parallel_state
    from megatron.core.distributed import DistributedDataParallelConfig

    parallel_state.destroy_model_parallel()
    bridge = AutoBridge.from_hf_pretrained(folder)
    provider = bridge.to_megatron_provider()
    # Megatron's fused cross entropy rounds its gradient to bf16, even in an fp32 model.
    vars(provider).update(
        moe_router_load_balancing_type="none", cross_entropy_loss_fusion=False, **settings
    )
    provider.apply_overrides_and_finalize(dtype=dtype, overrides=LAYOUTS[layout])
    if peft:
        provider.register_pre_wrap_hook(lambda model: _with_adapters(peft(model, training=True)))
    ddp = DistributedDataParallelConfig()
    return bridge, provider.provide_distributed_model(ddp, wrap_with_ddp=bool(peft))


def _with_adapters(chunks):
    """Give each A values that depend on no layout. B stays zero."""
    from megatron.core import parallel_state

    for name, adapter in chunks[0].named_modules():
        if name.endswith(".adapter"):
            weight = adapter.linear_in.weight
            per_expert = weight.dim() == 3
            group = adapter.expert_tp_group if per_expert else adapter.tp_group
            splits = {-1 if adapter.input_is_parallel else -2: group}
            if per_expert:
                splits[0] = parallel_state.get_expert_model_parallel_group()
            shape = list(weight.shape)
            for dim, group in splits.items():
                shape[dim] *= group.size()
            generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
            values = torch.randn(shape, generator=generator) * 0.1
            for dim, group in splits.items():
                values = values.chunk(group.size(), dim)[group.rank()]
            weight.detach().copy_(values)
    return chunks


def _forward(model, rows, **options):
    tokens = rows[:, :-1].npu()
    positions = torch.arange(tokens.shape[1]).expand_as(tokens).npu()
    return model(tokens, positions, None, **options)


@torch.no_grad()
def _logits(model):
    return _forward(model.eval(), TOKENS, runtime_gather_output=True).float().cpu()


def round_trip(folder, layout, target):
    bridge, models = build(folder, layout, torch.bfloat16)
    bridge.save_hf_pretrained(models, target, show_progress=False)
    return models[0].config.gradient_accumulation_fusion


def logits(folder, layout):
    return _logits(build(folder, layout, torch.float32)[1][0])


def lora(folder, layout, shared, target):
    """Take steps of SGD, and save the merged weights. Return the losses and the last logits."""
    from megatron.bridge.peft.lora import LoRA
    from megatron.core import parallel_state
    from megatron.core.distributed import finalize_model_grads

    peft = LoRA(dim=RANK, alpha=ALPHA, share_expert_adapters=shared)
    bridge, models = build(folder, layout, torch.float32, peft)
    (model,) = models
    replicas = parallel_state.get_data_parallel_group()
    rows = TOKENS.chunk(replicas.size())[replicas.rank()]
    losses = []
    for _ in range(STEPS):
        model.zero_grad_buffer()
        loss = _forward(model, rows, labels=rows[:, 1:].contiguous().npu()).mean()
        loss.backward()
        finalize_model_grads(models)
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.detach().sub_(parameter.main_grad, alpha=RATE)
        dist.all_reduce(loss := loss.detach(), group=replicas)
        losses.append(loss.item() / replicas.size())
    trained = {"losses": losses, "logits": _logits(model)}
    bridge.save_hf_pretrained(models, target, show_progress=False)
    return {**trained, "logits after the export": _logits(model)}


def in_2d(folder):
    from tests.support.checkpoints import failure_of

    def convert():
        build(folder, "one", torch.float32, tensor_model_parallel_size=2, tp_2d=True, tp_y=2)

    return failure_of(convert)
