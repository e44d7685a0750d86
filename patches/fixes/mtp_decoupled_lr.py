"""Multi-token prediction's copy of the embedding is not marked as one, so it misses
``--decoupled-lr`` and drifts from the first stage's.
"""

from typing import Any

from npu_adapter.patching import Fix, Original, Patch, Target, around

_MODEL = "megatron.core.models.common.language_module.language_module:LanguageModule"

PATCH = Patch(
    "mtp_decoupled_lr",
    "Gives multi-token prediction's copy of the embedding the decoupled learning rate.",
    [
        Target(
            f"{_MODEL}.setup_embeddings_and_output_layer(self)",
            around(f"{__name__}:set_up_tables"),
            until="0.17",
            shared=True,
        )
    ],
    fix=Fix(["#5034"], "Multi-token prediction's copy of the embedding misses --decoupled-lr."),
)


def set_up_tables(original: Original, self: Any) -> None:
    """By this mark the optimizer groups parameters, and both copies of a table must step alike."""
    from npu_adapter.mcore.layers.parameter_marks import STAGES_WITH_A_COPY

    original(self)
    if getattr(self, "mtp_process", False) and hasattr(self, "embedding"):
        self.embedding.word_embeddings.weight.is_embedding_or_output_parameter = True
        if not self.pre_process:
            STAGES_WITH_A_COPY.add(self)
