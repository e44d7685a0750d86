"""``torch_npu.contrib``, of which training scripts use only ``transfer_to_npu``."""
