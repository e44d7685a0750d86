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
LAYOUTS |= {f"tp_etp{size}": {**TP, "expert_tensor_parallel_size": size} for size in (1, 2)}
LAYOUTS["overlapped"] = {**TP, "tp_comm_overlap": True}
LAYOUTS["ep_in_pieces"] = EP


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
    if layout == "ep_in_pieces":  # No field of the provider's, so no override either.
        provider.moe_alltoall_overlap_comm = True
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
    from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer

    peft = LoRA(dim=RANK, alpha=ALPHA, share_expert_adapters=shared)
    bridge, models = build(folder, layout, torch.float32, peft)
    (model,) = models
    replicas = parallel_state.get_data_parallel_group()
    rows = TOKENS.chunk(replicas.size())[replicas.rank()]
    plain = {"sgd_momentum": 0.0, "weight_decay": 0.0, "clip_grad": 1e6}
    optimizer = get_megatron_optimizer(OptimizerConfig(optimizer="sgd", lr=RATE, **plain), models)
    losses, norms = [], []
    for _ in range(STEPS):
        model.zero_grad_buffer()
        optimizer.zero_grad()
        loss = _forward(model, rows, labels=rows[:, 1:].contiguous().npu()).mean()
        loss.backward()
        finalize_model_grads(models)
        norms.append(float(optimizer.step()[1]))
        dist.all_reduce(loss := loss.detach(), group=replicas)
        losses.append(loss.item() / replicas.size())
    trained = {"losses": losses, "norms": norms, "logits": _logits(model)}
    bridge.save_hf_pretrained(models, target, show_progress=False)
    return {**trained, "logits after the export": _logits(model)}


def _adapted(layout, lora, **options):
    """One MoE layer of Megatron's own, with Bridge's adapters as Bridge initialises them."""
    from megatron.bridge.peft.lora import LoRA
    from megatron.core import parallel_state, tensor_parallel
    from megatron.core.models.gpt import GPTModel, gpt_layer_specs
    from megatron.core.transformer import TransformerConfig

    sizes = {name: size for name, size in LAYOUTS[layout].items() if name.endswith("_size")}
    parallel_state.destroy_model_parallel()
    parallel_state.initialize_model_parallel(**sizes)
    torch.manual_seed(0)
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    shape = {"num_layers": 1, "hidden_size": 32, "num_attention_heads": 4, "num_moe_experts": 4}
    options |= {"hidden_dropout": 0.0, "attention_dropout": 0.0, "init_method_std": 0.1}
    options |= {"moe_grouped_gemm": True, "moe_token_dispatcher_type": "alltoall"}
    config = TransformerConfig(**shape, **LAYOUTS[layout], **options, add_bias_linear=False)
    spec = gpt_layer_specs.get_gpt_decoder_block_spec(config, use_transformer_engine=True)
    model = GPTModel(config, spec, 384, 16).npu()
    LoRA(dim=RANK, alpha=RANK, **lora)([model], training=True)
    return model


def _of_each_rank(tensor):
    parts = [torch.empty_like(tensor) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, tensor.detach().contiguous())
    return parts


def first_values(layout, shared):
    """Each rank's A of the experts' first linear."""
    model = _adapted(layout, {"target_modules": ["linear_fc1"], "share_expert_adapters": shared})
    adapter = model.decoder.layers[0].mlp.experts.linear_fc1.adapter
    return [part.cpu() for part in _of_each_rank(adapter.linear_in.weight)]


def adapted_and_merged(name):
    """The losses and the gradients of A, B and the embedding: with the adapter of this part of the
    MLP, and by the chain rule with that adapter merged into its weight."""
    overlap = {"moe_shared_expert_intermediate_size": 32, "moe_shared_expert_overlap": True}
    model = _adapted("tp_etp1", {"target_modules": [f"*mlp.{name}"]}, **overlap)
    layer, rank = model.decoder.layers[0].mlp.get_submodule(name), dist.get_rank()
    a, b, weight = (part.weight for part in (*_factors(layer.adapter), layer.to_wrap))
    b.detach().copy_(torch.randn(b.shape, generator=torch.Generator().manual_seed(rank)) * 0.3)
    table = model.embedding.word_embeddings.weight.requires_grad_()

    def with_gradients(*inputs):
        losses = _forward(model, TOKENS, labels=TOKENS[:, 1:].contiguous().npu())
        return [losses.detach(), *torch.autograd.grad(losses.mean(), inputs)]

    found = with_gradients(table, a, b)
    is_row = layer.adapter.input_is_parallel
    whole_a = torch.cat(_of_each_rank(a), int(is_row)).requires_grad_()
    whole_b = torch.cat(_of_each_rank(b)).requires_grad_()
    update = whole_b @ whole_a
    update = update if name == "router" else update.chunk(2, int(is_row))[rank]
    weight.requires_grad_().detach().add_(update.detach())
    layer.disable_adapter_layers()
    *expected, of_weight = with_gradients(table, weight)
    of_a, of_b = torch.autograd.grad(update, [whole_a, whole_b], of_weight)
    of_a, of_b = (sum(_of_each_rank(share)) for share in (of_a, of_b))
    expected += [of_a.chunk(2, int(is_row))[rank], of_b.chunk(2)[rank]]
    return [[tensor.cpu() for tensor in side] for side in (found, expected)]


def _factors(adapter):
    return adapter.linear_in, adapter.linear_out


def exported_router(folder, target):
    from megatron.bridge.peft.lora import LoRA

    peft = LoRA(target_modules=["router"], dim=RANK, alpha=ALPHA, lora_B_init_method="normal")
    bridge, models = build(folder, "tp_etp1", torch.float32, peft)
    bridge.save_hf_pretrained(models, target, show_progress=False)
    return _logits(models[0])


def loading(folder):
    from tests.support.checkpoints import failure_of

    return failure_of(lambda: build(folder, "one", torch.float32))


def in_2d(folder):
    from tests.support.checkpoints import failure_of

    def convert():
        build(folder, "one", torch.float32, tensor_model_parallel_size=2, tp_2d=True, tp_y=2)

    return failure_of(convert)
