from npu_adapter.emulator.hccl import ProcessGroupHCCL

__all__ = ["ProcessGroupHCCL"]
