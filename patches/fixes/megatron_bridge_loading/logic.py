"""What Megatron-Bridge's load from Hugging Face leaves unfilled."""

from __future__ import annotations

import fnmatch
from typing import Any

from megatron.core.utils import unwrap_model

from npu_adapter.mcore.frameworks.unfilled import report, watched
from npu_adapter.patching import Original, bind


def load_every_parameter(original: Original, *args: Any, **kwargs: Any) -> Any:
    given = bind(original, args, kwargs).arguments
    models = given["megatron_model"]
    models = unwrap_model(models if isinstance(models, list) else [models])
    # The caller's own, such as a critic's head, and what LoRA and distillation add.
    new = ["*.adapter.*", "_teacher_model.*", "_loss_modules.*"]
    new += given["allowed_mismatched_params"] or ()
    expected = [
        (name, parameter)
        for model in models
        for name, parameter in model.named_parameters()
        if not any(fnmatch.fnmatch(name, pattern) for pattern in new)
    ]
    with watched(expected) as unfilled:
        loaded = original(*args, **kwargs)
    source = given["hf_pretrained"].model_name_or_path
    report(unfilled, source, are_initialized=models[0].config.perform_initialization)
    return loaded
