"""Where a model is watched, in the order of its forward pass, and which patches serve each place.

A place is the result of a module, so it means the same in every layer spec. A wrong value there
blames that module. A wrong gradient blames the module of the next place, whose gradient was right.
"""

from __future__ import annotations

import re
from typing import NamedTuple

_LINEAR = "tp_overlap", "grad_accumulation", "te_spec", "hccl"
_ACTIVATIONS = "swiglu", "gelu", "activation_clamp"
_EXPERTS = "grouped_matmul", "token_permute", *_ACTIVATIONS, "moe_aux_loss_scale"
_ATTENTION = "attention", "masked_softmax", "context_parallel", "sparse_attention"
_ROTATION = "rope", "norm", "mla_gradients"


class Place(NamedTuple):
    """`module` makes it. It is that module's output, or that `argument` of `reader`.

    `split` tells that tensor parallelism cuts its features.
    """

    module: str
    patches: tuple[str, ...]
    split: bool = False
    reader: str | None = None
    argument: int = 0
    label: str = "output"
    backward: bool = True

    @property
    def site(self) -> tuple[bool, str]:
        """Places of one site lie side by side, and not one after the other."""
        return self.reader is None, self.reader or self.module

    def field(self, prefix: str) -> str:
        return f"{join(prefix, self.module)}:{self.label}"


_CORE = "self_attention.core_attention"
#: What the layer gets, before it is replaced by the recorded input.
INPUT = Place("", (), reader="", label="input")
ROUTER = Place("mlp.router", (), backward=False)
_QKV = Place("self_attention.linear_qkv", ("norm", *_LINEAR), split=True)
#: The values' gradient is far larger, and would hide theirs.
QUERIES_AND_KEYS = _QKV._replace(label="queries and keys")
_ATTENDED = Place("self_attention", ("gated_delta_net", "norm", *_LINEAR))
_SHARED = Place("mlp.shared_experts", (*_ACTIVATIONS, *_LINEAR), backward=False)
_MLP, _OUTPUT = Place("mlp", _EXPERTS), Place("", ("recompute", "fp32_residual"))
#: Sums, and the term that would hide the other one: the residual's gradient, or shared experts.
TERMS = {
    (INPUT, "backward"): _ATTENDED,
    (_ATTENDED, "backward"): _OUTPUT,
    (_MLP, "forward"): _SHARED,
}
IN_A_LAYER = [
    INPUT,
    Place("input_layernorm", ("norm",)),
    Place("mixer", ("mamba", "norm", *_LINEAR)),
    _QKV,
    QUERIES_AND_KEYS,
    *(
        Place("self_attention", _ROTATION, split=True, reader=_CORE, argument=index, label=label)
        for index, label in enumerate(("query", "key", "value"))
    ),
    Place(_CORE, _ATTENTION, split=True),
    Place("self_attention.linear_proj", _LINEAR),
    _ATTENDED,
    Place("pre_mlp_layernorm", ("norm",)),
    _SHARED,
    ROUTER,
    Place("mlp.linear_fc1", ("norm", *_LINEAR), split=True),
    Place("mlp", _ACTIVATIONS, split=True, reader="mlp.linear_fc2", label="activation"),
    Place("mlp.linear_fc2", _LINEAR),
    _MLP,
    _OUTPUT,
]
FINAL_NORM = [INPUT, Place("", ("norm",))]
OUTPUT_LAYER = [Place("", _LINEAR, split=True)]
LOSS = [Place("", ("cross_entropy",))]
EMBEDDING_PATCHES = ("embedding",)
TRANSFER_PATCHES = ("hccl",)
OPTIMIZER_PATCHES = (
    "optimizer_step",
    "optimizer_precision",
    "optimizer_offload",
    "optimizer_swap",
    "muon",
)


def join(*names: str) -> str:
    return ".".join(filter(None, names))


def places_in(block: str) -> list[Place]:
    if block.endswith("final_layernorm"):
        return FINAL_NORM
    return {"output_layer": OUTPUT_LAYER, "loss": LOSS}.get(block, IN_A_LAYER)


def position_of(name: str) -> tuple[int, int]:
    """Sorts blocks, modules and parameters as the forward pass meets them."""
    parts = "embedding.", "coder.layers.", "final_layernorm", "mtp.", "output_layer", "loss"
    part = 3 if "mtp." in name else next((n for n, p in enumerate(parts) if p in name), -1)
    number = re.search(r"layers\.(\d+)", name)
    return part, int(number[1]) if number else 0


def patches_for_gradient(parameter: str) -> tuple[str, ...]:
    """Those that compute it, and then those that sum it over ranks."""
    own = {
        "norm": ("norm",),
        ".experts.": ("grouped_matmul", "grad_accumulation"),
        "router": ("token_permute", "moe_aux_loss_scale"),
        "embeddings": ("embedding", "grad_accumulation", "tied_embedding_gradient"),
        "core_attention": _ATTENTION,
        "": ("grad_accumulation", "tp_overlap", "delayed_wgrad"),
    }
    return *next(own[word] for word in own if word in parameter), "parameter_marks", "hccl"
