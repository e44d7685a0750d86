"""Applies a resolved plan: DTensor tensor parallelism, and sequence parallelism in the blocks."""

from __future__ import annotations

import copy
import functools
from contextvars import ContextVar
from typing import Any

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    ParallelStyle,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)

from npu_adapter.errors import UnsupportedError
from npu_adapter.parallel.fsdp.plan import tied_names, untied

Styles = dict[str, ParallelStyle | str]

#: Set while the loss is computed on logits that are split along the vocabulary.
logits_stay_sharded = ContextVar("logits_stay_sharded", default=False)

_SEQUENCE = Shard(1)


def apply_plan(
    model: nn.Module, mesh: DeviceMesh, styles: Styles, sequence_blocks: list[nn.Module]
) -> None:
    """`sequence_blocks` are the blocks between which activations are split by sequence."""
    ties = tied_names(model)
    sublayers, others = _sublayers(model, styles, sequence_blocks)
    reduce_by_sequence = {module for sublayer in sublayers for module in sublayer.modules()}
    for name, style in styles.items():
        module = model.get_submodule(name)
        if isinstance(style, ParallelStyle):
            # torch's styles remember the module that they were last applied to.
            _apply(module, mesh, copy.copy(style))
        elif style == "colwise_gather_output" and _is_output_layer(model, name):
            _apply(module, mesh, ColwiseParallel(use_local_output=False))
            module.register_forward_hook(_gather_logits)
        else:
            _apply(module, mesh, _named_style(style, module in reduce_by_sequence))
    for module in others:
        _apply(module, mesh, SequenceParallel(use_local_output=True))
    for sublayer in sublayers:
        sublayer.register_forward_pre_hook(_on_hidden_states(_gather, mesh), with_kwargs=True)
    if sequence_blocks:
        first, last = sequence_blocks[0], sequence_blocks[-1]
        first.register_forward_pre_hook(_on_hidden_states(_split, mesh), with_kwargs=True)
        last.register_forward_hook(functools.partial(_gather_output, mesh))
    for names in ties:
        _tie_again(model, names)


def _apply(module: nn.Module, mesh: DeviceMesh, style: ParallelStyle) -> None:
    frozen = [name for name, p in module.named_parameters() if not p.requires_grad]
    parallelize_module(module, mesh, style)
    # SequenceParallel makes every parameter trainable.
    for name in frozen:
        module.get_parameter(name).requires_grad_(False)


def _named_style(name: str, by_sequence: bool) -> ParallelStyle:
    summed = _SEQUENCE if by_sequence else Replicate()
    if name == "colwise":
        return ColwiseParallel()
    if name == "rowwise":
        return RowwiseParallel(output_layouts=summed)
    if name in ("colwise_gather_output", "embedding_colwise"):
        return ColwiseParallel(output_layouts=Replicate())
    if name in ("rowwise_split_input", "embedding_rowwise"):
        return RowwiseParallel(input_layouts=Replicate(), output_layouts=summed)
    # A norm over each head. Any split of its rows tells DTensor to sum the weight's gradient.
    return SequenceParallel(sequence_dim=0, use_local_output=True)


def _is_output_layer(model: nn.Module, name: str) -> bool:
    if hasattr(model, "get_output_embeddings"):
        return model.get_output_embeddings() is model.get_submodule(name)  # type: ignore[operator]
    return "." not in name


def _gather_logits(module: nn.Module, args: Any, logits: DTensor) -> Tensor:
    return logits if logits_stay_sharded.get() else logits.full_tensor()


def _sublayers(
    model: nn.Module, styles: Styles, blocks: list[nn.Module]
) -> tuple[list[nn.Module], list[nn.Module]]:
    """Sort the blocks' children into attention or MLP, and the rest that has parameters."""
    style_of = {model.get_submodule(name): style for name, style in styles.items()}
    stacks = {name.rpartition(".")[0] for name, m in model.named_modules() if m in blocks}
    if len(stacks) > 1:
        raise _not_by_sequence(f"they lie in several stacks: {', '.join(sorted(stacks))}")
    sublayers, others = [], []
    for block in blocks:
        if next(block.parameters(recurse=False), None) is not None:
            raise _not_by_sequence(f"{type(block).__name__} holds a parameter itself")
        for name, child in block.named_children():
            inner = [style_of[module] for module in child.modules() if module in style_of]
            if not inner and any(p.dim() > 1 for p in child.parameters()):
                raise _not_by_sequence(f"the plan does not split {name}, which is not a norm")
            if not inner:
                others += [child] if next(child.parameters(), None) is not None else []
            elif (
                child in style_of
                or not all(isinstance(style, str) for style in inner)
                or not {"rowwise", "rowwise_split_input"} & set(inner)
            ):
                raise _not_by_sequence(f"{name} is not a group of layers that ends in 'rowwise'")
            else:
                sublayers.append(child)
    return sublayers, others


def _not_by_sequence(reason: str) -> UnsupportedError:
    return UnsupportedError(
        "sequence_parallel=True needs one stack of blocks, made of norms and of sublayers with "
        f"named styles, but {reason}. Leave it out, and put torch's SequenceParallel into the "
        "plan instead."
    )


def _on_hidden_states(change: Any, mesh: DeviceMesh) -> Any:
    def hook(module: nn.Module, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict]:
        if args:
            return (change(args[0], mesh), *args[1:]), kwargs
        name = "hidden_states" if "hidden_states" in kwargs else next(iter(kwargs))
        return args, {**kwargs, name: change(kwargs[name], mesh)}

    return hook


def _split(hidden: Tensor, mesh: DeviceMesh) -> Tensor:
    if hidden.shape[1] % mesh.size():
        raise UnsupportedError(
            f"sequence parallelism cannot share {hidden.shape[1]} tokens among {mesh.size()} "
            "ranks. Pad the sequence to a multiple of the tensor size times the context size."
        )
    whole = DTensor.from_local(hidden, mesh, [Replicate()], run_check=False)
    return whole.redistribute(placements=[_SEQUENCE]).to_local()


def _gather(hidden: Tensor, mesh: DeviceMesh) -> DTensor:
    """Stays a DTensor, so that the gradients of query, key and value are reduced together."""
    part = DTensor.from_local(hidden, mesh, [_SEQUENCE], run_check=False)
    return part.redistribute(placements=[Replicate()])


def _gather_output(mesh: DeviceMesh, module: nn.Module, args: Any, output: Any) -> Any:
    if isinstance(output, tuple):
        return (_gather(output[0], mesh).to_local(), *output[1:])
    return _gather(output, mesh).to_local()


def _tie_again(model: nn.Module, names: list[str]) -> None:
    first, *rest = (model.get_parameter(name) for name in names)
    if any(getattr(p, "placements", None) != getattr(first, "placements", None) for p in rest):
        raise untied(names)
    for name in names[1:]:
        owner, _, attribute = name.rpartition(".")
        model.get_submodule(owner).register_parameter(attribute, first)
