"""``--profile`` starts Nsight Systems, or with ``--use-pytorch-profiler`` torch's profiler, and
neither sees an NPU. Here both start torch_npu's. ``--record-memory-history`` starts CUDA's
allocator trace in a form that torch_npu lacks, or not at all; here it starts the NPU's.

Retire it when torch's own profiler and allocator trace serve the NPU.
"""

from npu_adapter.mcore.options.conditions import not_given
from npu_adapter.mcore.options.declarations import CheckArguments, Flag, MindSpeedFlag, Refusal
from npu_adapter.patching import Patch, Target, around, returning

_TRAINING = "megatron.training.training"

PATCH = Patch(
    "profiler",
    "Runs --profile on torch_npu's profiler, and --record-memory-history on the NPU's allocator.",
    [
        Target(f"{_TRAINING}:train", around(f"{__name__}.logic:train"), shared=True),
        Target(f"{_TRAINING}:train_step", around(f"{__name__}.logic:train_step"), shared=True),
        Target(
            f"{_TRAINING}:setup_model_and_optimizer",
            around(f"{__name__}.logic:setup_model_and_optimizer"),
            shared=True,
        ),
        # The target above has started the recording by then.
        Target(
            "megatron.training.utils.utils:start_memory_history_recording(profiling)",
            returning(None),
            since="0.19",
        ),
    ],
    options=[
        CheckArguments(f"{__name__}.logic:check_arguments"),
        Flag(
            "--profile-save-path",
            on_config=False,
            metavar="FOLDER",
            help="Where --profile writes. By default, torch_profile beside --tensorboard-dir.",
        ),
        Flag(
            "--profile-level",
            on_config=False,
            choices=["level0", "level1", "level2"],
            default="level1",
            help="torch_npu's level of detail. level1 adds collectives and the AI Core's metrics.",
        ),
        Flag(
            "--profile-with-memory",
            on_config=False,
            action="store_true",
            help="With --profile, record each operator's memory as well.",
        ),
        MindSpeedFlag(
            "--profile-with-stack",
            "--pytorch-profiler-collect-callstack",
            "pytorch_profiler_collect_callstack",
        ),
        MindSpeedFlag(
            "--profile-record-shapes",
            "--pytorch-profiler-collect-shapes",
            "pytorch_profiler_collect_shapes",
        ),
        MindSpeedFlag("--profile-with-cpu", "nothing, since the host is always profiled"),
    ],
    feature=[f"{__name__}.logic:Window.before_step"],
    when_off=[
        Refusal("record_memory_history"),
        Refusal("profile", only_if=not_given("use_pytorch_profiler")),
    ],
)
