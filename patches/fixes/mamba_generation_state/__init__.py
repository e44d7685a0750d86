"""The Mamba mixer loses a request's state in silence: when a static batch decodes, and after a
short piece of a chunked prompt.

Retire it when the mixer keeps each request's state in both.
"""

from npu_adapter.patching import Fix, Patch, Target, around

_MIXER = "megatron.core.ssm.mamba_mixer:MambaMixer"

PATCH = Patch(
    "mamba_generation_state",
    "Keeps each request's Mamba state in static batches and chunked prefill.",
    [
        Target(
            f"{_MIXER}._ssm_prefill(self, zxBCdt, conv_state, ssm_state, seq_idx, cu_seqlens, ...)",
            around(f"{__name__}.logic:prefill"),
            since="0.16",
            until="0.19",
        ),
        Target("<ssm_decode>", around(f"{__name__}.logic:decode")),
    ],
    fix=Fix(
        [],
        "Mamba mixes up a static batch's requests, and loses state after a short chunk of a "
        "prompt.",
    ),
)
