"""Megatron's Mamba-2 mixer needs mamba-ssm and causal-conv1d, and generates on Triton kernels of
its own. torch_npu has none that can train it. Chunked forms on matmuls take their place.

Retire it when torch_npu can train the scan, and Megatron lets a backend register it.
"""

from npu_adapter.mcore.options.declarations import SpeedOnly
from npu_adapter.mcore.te.installed import ANY_VERSION
from npu_adapter.patching import Patch, Target, constant, deferred, instead, returning

_SSM = "megatron.core.ssm"
_MIXER = f"{_SSM}.mamba_mixer"
_ROWS = "megatron.core.inference.contexts.attention_context.triton.tensor_ops"

_CONVOLVE = "npu_adapter.ops.ssm.convolution:causal_conv1d_varlen_fn"

# The module that holds a kernel, ours of the same name, and the first and last release.
_KERNELS = [
    (_MIXER, f"{__name__}.mamba_norm:ExtendedRMSNorm", "0.13", None),
    (_MIXER, "npu_adapter.ops.ssm.mamba_scan:mamba_split_conv1d_scan_combined", "0.13", None),
    (_MIXER, "npu_adapter.ops.ssm.mamba_scan:mamba_chunk_scan_combined", "0.13", None),
    (_MIXER, "npu_adapter.ops.ssm.convolution:causal_conv1d_fn", "0.13", None),
    (_MIXER, "npu_adapter.ops.ssm.convolution:causal_conv1d_varlen_states", "0.16", "0.19"),
    (_ROWS, f"{__name__}.mixed_steps:tensor_get_slice_after", "0.16", None),
    (_ROWS, f"{__name__}.mixed_steps:tensor_merge", "0.16", None),
    (_ROWS, f"{__name__}.mixed_steps:tensor_masked_update", "0.16", None),
    (_MIXER, "npu_adapter.ops.ssm.convolution:causal_conv1d_update", "0.13", None),
    (_MIXER, "npu_adapter.ops.ssm.mamba_scan:selective_state_update", "0.13", None),
    (_MIXER, "npu_adapter.ops.ssm.mamba_scan:mamba_chunk_scan_combined_varlen", "0.17", None),
    (_MIXER, f"{__name__}.logic:scatter_intermediate_ssm", "0.19", None),
    (_MIXER, f"{__name__}.logic:scatter_intermediate_conv", "0.19", None),
    (_MIXER, "npu_adapter.ops.ssm.convolution:causal_conv1d_varlen_carry_states", "0.20", None),
    ("<causal_conv1d_varlen>", _CONVOLVE, None, None),
]

PATCH = Patch(
    "mamba",
    "Trains and runs the Mamba-2 layers of hybrid models in chunks, on matmuls.",
    [
        *(
            Target(
                f"{module}:{path.partition(':')[2]}",
                instead(path),
                since=since,
                until=until,
                create=True,
            )
            for module, path, since, until in _KERNELS
        ),
        Target(f"{_MIXER}:HAVE_MAMBA_SSM", constant(True), since="0.13"),
        Target(f"{_MIXER}:MAMBA_HAS_STATE_DTYPE", constant(True), since="0.19"),
        Target(
            f"{_MIXER}:_check_mamba_sequence_packing_support", returning((True, None)), since="0.16"
        ),
        # It asks for TransformerEngine only to order the tokens of packed sequences.
        Target(
            f"{_SSM}.mamba_context_parallel:tex",
            deferred("npu_adapter.mcore.attention.partition:tex_stand_in"),
            since="0.16",
        ),
        Target(f"{_SSM}.mamba_context_parallel:is_te_min_version", ANY_VERSION, since="0.16"),
    ],
    options=[SpeedOnly("mamba_replay_ssm", "each drafted token's state is kept instead")],
    feature=["npu_adapter.ops.ssm.mamba_scan:mamba_chunk_scan_combined"],
)
