"""A model's repeated blocks: finding them, recomputing them and compiling them.

Both wrappers replace ``forward`` and leave the module where it is, so no parameter is renamed.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from npu_adapter import torch_compat
from npu_adapter.errors import UnsupportedError
from npu_adapter.parallel.selective_checkpoint import selective_checkpoint_context

Backend = str | Callable[..., Any]

CHECKPOINT_OPTIONS: dict[str, dict[str, Any]] = {
    "full": {},
    "selective": {"context_fn": selective_checkpoint_context},
}


def find_blocks(model: nn.Module, given: Iterable[nn.Module] | None) -> list[nn.Module]:
    if given is not None:
        blocks, inner = list(given), set(model.modules()) - {model}
        if not inner.issuperset(blocks) or len(set(blocks)) < len(blocks):
            raise UnsupportedError("blocks must be submodules of the model, each listed once.")
        return blocks
    if blocks := list(_listed_modules(model)):
        return blocks
    raise UnsupportedError(
        f"{type(model).__name__} holds no ModuleList or ModuleDict of layers. Pass them in the "
        "order in which they run as blocks=[...], or blocks=[] to shard the model as one piece."
    )


def _listed_modules(module: nn.Module, listed: bool = False) -> Iterator[nn.Module]:
    """The members of the outermost lists."""
    is_list = isinstance(module, nn.ModuleList | nn.ModuleDict)
    if listed and not is_list:
        if next(module.parameters(), None) is not None:
            yield module
        return
    for child in module.children():
        yield from _listed_modules(child, is_list)


def recompute(block: nn.Module, mode: str) -> None:
    forward = block.forward

    @functools.wraps(forward)
    def recomputed(*args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return forward(*args, **kwargs)

        # checkpoint saves the generators of the devices that it finds among positional arguments.
        def run(*values: Any) -> Any:
            keywords = {name: values[len(args) + i] for i, name in enumerate(kwargs)}
            return forward(*values[: len(args)], **keywords)

        return checkpoint(
            run,
            *args,
            *kwargs.values(),
            use_reentrant=False,
            preserve_rng_state=True,
            **CHECKPOINT_OPTIONS[mode],
        )

    block.forward = recomputed


def check_backend(backend: Backend, option: str) -> None:
    known = torch.compiler.list_backends(exclude_tags=())
    if not callable(backend) and backend not in known:
        raise UnsupportedError(
            f"{option}={backend!r} is no backend of torch.compile. Use one of {', '.join(known)}."
        )


def compile_block(block: nn.Module, backend: Backend) -> None:
    compiled = torch.compile(block.forward, backend=backend)

    def forward(*args: Any, **kwargs: Any) -> Any:
        # Nothing is compiled before the first call, so that is where a backend fails.
        try:
            return compiled(*args, **kwargs)
        except torch_compat.compiler_failure() as error:
            raise UnsupportedError(
                f"compile_backend={backend!r} failed on {type(block).__name__}: "
                f"{error.inner_exception!r}. On an NPU, 'inductor' needs the Triton-Ascend "
                "package. Choose another backend, or leave compile_backend out."
            ) from error

    block.forward = forward
