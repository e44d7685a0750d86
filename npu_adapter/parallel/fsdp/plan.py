"""Reads a tensor-parallel plan, and checks it against the model before anything is changed."""

from __future__ import annotations

from collections.abc import Mapping
from fnmatch import fnmatchcase

from torch import nn
from torch.distributed.tensor.parallel import ParallelStyle

from npu_adapter.errors import UnsupportedError

Plan = Mapping[str, ParallelStyle | str]

# The names are those of Hugging Face's plans; each goes with the modules that it can split.
_APPLIES_TO: dict[str, type[nn.Module]] = {
    "colwise": nn.Linear,
    "rowwise": nn.Linear,
    "colwise_gather_output": nn.Linear,
    "rowwise_split_input": nn.Linear,
    "embedding_rowwise": nn.Embedding,
    "embedding_colwise": nn.Embedding,
    "replicated_with_grad_allreduce": nn.Module,
}
_OLDER_NAMES = {"colwise_rep": "colwise_gather_output", "rowwise_rep": "rowwise_split_input"}
_SPLITS_ROWS = ("colwise", "colwise_gather_output", "embedding_rowwise")
_HEAD_COUNTS = (
    "num_heads",
    "num_attention_heads",
    "n_heads",
    "n_head",
    "num_key_value_heads",
    "num_kv_heads",
    "n_kv_heads",
)


def resolve_plan(model: nn.Module, plan: Plan | None, ranks: int) -> dict[str, ParallelStyle | str]:
    """Return the style of each planned module, by the module's full name."""
    given = plan is not None
    plan = plan if given else getattr(model, "_tp_plan", None)
    if not plan:
        raise UnsupportedError(
            f"the mesh has {ranks} tensor-parallel ranks, but {type(model).__name__} has no plan. "
            "Pass one, such as plan={'layers.*.up': 'colwise', 'layers.*.down': 'rowwise'}."
        )
    modules = dict(model.named_modules())
    styles: dict[str, ParallelStyle | str] = {}
    for pattern, style in plan.items():
        names = [name for name in modules if _matches(name, pattern)]
        # A model's own plan also covers variants that were not built, and other pipeline stages.
        if not names and (given or any(_matches(n, pattern) for n, _ in model.named_parameters())):
            raise UnsupportedError(
                f"the plan's entry {pattern!r} names no module of {type(model).__name__}. Pass a "
                "plan whose keys are names from model.named_modules(), with * for one level."
            )
        for name in names:
            styles[name] = _OLDER_NAMES.get(style, style) if isinstance(style, str) else style
    for name, style in styles.items():
        if not isinstance(style, ParallelStyle):
            _check_style(name, modules[name], style, ranks)
        if style == "colwise" or type(style).__name__ == "ColwiseParallel":
            _check_heads(name, modules, ranks)
    _check_ties(model, styles)
    return styles


def tied_names(model: nn.Module) -> list[list[str]]:
    """The names of each parameter that has several."""
    names: dict[nn.Parameter, list[str]] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names.setdefault(parameter, []).append(name)
    return [group for group in names.values() if len(group) > 1]


def _matches(name: str, pattern: str) -> bool:
    parts, wanted = name.split("."), pattern.split(".")
    return len(parts) == len(wanted) and all(map(fnmatchcase, parts, wanted))


def _check_style(name: str, module: nn.Module, style: str, ranks: int) -> None:
    if not isinstance(module, _APPLIES_TO.get(style, ())):
        fitting = [known for known, kind in _APPLIES_TO.items() if isinstance(module, kind)]
        raise UnsupportedError(
            f"the style {style!r} cannot split {name}, a {type(module).__name__}. In plan=, give "
            f"it a ParallelStyle or one of: {', '.join(fitting)}."
        )
    # These two exchange plain tensors, and take every rank's to be as wide as their own.
    width = {"colwise": "out_features", "rowwise": "in_features"}.get(style)
    if width and getattr(module, width) % ranks:
        raise UnsupportedError(
            f"{name} has {width}={getattr(module, width)}, which {ranks} tensor-parallel ranks "
            "cannot share equally. Choose a tensor size that divides it."
        )


def _check_heads(name: str, modules: dict[str, nn.Module], ranks: int) -> None:
    owner_name = name.rpartition(".")[0]
    owner = modules[owner_name]
    counts = [getattr(owner, attribute, None) for attribute in _HEAD_COUNTS]
    head_size = getattr(owner, "head_dim", None)
    if isinstance(head_size, int):
        counts.append(getattr(modules[name], "out_features", 0) // head_size)
    # The model itself may state its head count, but its output layer has no heads.
    for count in counts if owner_name else ():
        if isinstance(count, int) and count % ranks:
            raise UnsupportedError(
                f"{owner_name} has {count} query or key-value heads, which {ranks} tensor-parallel "
                "ranks cannot share equally. Choose a tensor size that divides both counts."
            )


def _check_ties(model: nn.Module, styles: dict[str, ParallelStyle | str]) -> None:
    for names in tied_names(model):
        found = [styles.get(name.rpartition(".")[0]) for name in names]
        if any(isinstance(style, ParallelStyle) for style in found):
            continue  # How it splits shows only once it is applied.
        if len({style and style in _SPLITS_ROWS for style in found}) > 1:
            raise untied(names)


def untied(names: list[str]) -> UnsupportedError:
    return UnsupportedError(
        f"{' and '.join(names)} are one tied weight, which the plan splits in different ways. "
        "Give the embedding 'embedding_rowwise' and the output layer 'colwise_gather_output'."
    )
