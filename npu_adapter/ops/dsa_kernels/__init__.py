"""DeepSeek's sparse attention: the indexer's choice of keys, attention over them, and its loss.

Tensors have their tokens first, one sample after the other. `Run`s say which keys a query may see.
"""

from npu_adapter.ops.dsa_kernels.attention import attend
from npu_adapter.ops.dsa_kernels.indexer import Indexer, select
from npu_adapter.ops.dsa_kernels.loss import Teacher, indexer_loss
from npu_adapter.ops.dsa_kernels.pieces import Run, runs_of

__all__ = ["Indexer", "Run", "Teacher", "attend", "indexer_loss", "runs_of", "select"]
