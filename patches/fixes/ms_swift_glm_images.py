"""ms-swift gives GLM-4.5V's processor the images' tokens alone, and then passes on its
`mm_token_type_ids` as those of the whole sample. The job stops at its first batch.
"""

from typing import Any

from npu_adapter.mcore.frameworks.mindspeed_stand_in import decline_beside_mindspeed
from npu_adapter.patching import Fix, Framework, Original, Patch, Target, around

PATCH = Patch(
    "ms_swift_glm_images",
    "Lets GLM-4.5V train on images.",
    [
        Target(
            "swift.template.templates.glm:GLM4_5VTemplate._encode(self, inputs)",
            around(f"{__name__}:without_token_types"),
        )
    ],
    framework=Framework("swift.megatron", "ms-swift", oldest="4.6", newest="4.6"),
    decline=decline_beside_mindspeed,
    fix=Fix([], None),
)


def without_token_types(original: Original, template: Any, inputs: Any) -> dict[str, Any]:
    """Positions and embeddings then find the images by their tokens."""
    encoded = original(template, inputs)
    encoded.pop("mm_token_type_ids", None)
    return encoded
