"""Only rank 0 writes a dataset's indices, so Megatron needs a folder that every node reads. With
MindSpeed-LLM's ``--no-shared-storage``, one rank of each node writes them for that node.

Retire it when Megatron builds its indices on each node.
"""

from npu_adapter.mcore.options.declarations import CheckArguments, Flag
from npu_adapter.patching import Patch, Target, around

PATCH = Patch(
    "node_local_data",
    "Builds the dataset's indices on each node, for --no-shared-storage.",
    [
        Target(
            "megatron.core.datasets.blended_megatron_dataset_builder:"
            "BlendedMegatronDatasetBuilder.build(self)",
            around(f"{__name__}.logic:build"),
        ),
    ],
    options=[
        Flag(
            "--no-shared-storage",
            on_config=False,
            action="store_true",
            help="Each node has its own copy of the data, and builds its own indices.",
        ),
        CheckArguments(f"{__name__}.logic:note_the_node"),
    ],
)
