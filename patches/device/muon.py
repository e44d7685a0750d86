"""Megatron takes Muon, SOAP and their kin from the emerging-optimizers package, which imports
Triton and compiles its updates. Megatron then reports it as missing, or fails to import.
Translated, it runs on plain matmuls.

Retire it when emerging-optimizers imports without Triton.
"""

from npu_adapter.patching import Patch

PATCH = Patch(
    "muon",
    "Translates emerging-optimizers, so that Muon and its variants run without Triton.",
    translates=["emerging_optimizers"],
    feature=["emerging_optimizers.orthogonalized_optimizers.muon_utils:newton_schulz"],
)
