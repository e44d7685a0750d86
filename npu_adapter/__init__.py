"""Run stock Megatron on Huawei Ascend NPUs."""
