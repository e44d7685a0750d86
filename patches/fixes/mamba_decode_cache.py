"""From 0.18 the Mamba mixer decodes with a copy of its decay, and from 0.21 of its convolution too.
They are renewed when the model leaves training mode. A model that stays in eval mode while its
weights are loaded or refitted goes on with the old ones. Here decoding reads the parameters.

Retire it when Megatron renews these copies after every change of the weights.
"""

from typing import Any

from npu_adapter.patching import Fix, Original, Patch, Target, around, returning, swapped

_MIXER = "megatron.core.ssm.mamba_mixer:MambaMixer"

PATCH = Patch(
    "mamba_decode_cache",
    "Makes Mamba decode with its present weights after a load or a refit.",
    [
        Target(
            f"{_MIXER}._get_decode_A_neg_exp(self)", around(f"{__name__}:live_decay"), since="0.18"
        ),
        Target(f"{_MIXER}._use_inference_param_caches(self)", returning(False), since="0.21"),
    ],
    fix=Fix([], "After a refit in eval mode, Mamba decodes with old weights."),
)


def live_decay(original: Original, self: Any) -> Any:
    """In training mode upstream reads the parameter. No write to it can be detected for sure."""
    with swapped(self, training=True):
        return original(self)
