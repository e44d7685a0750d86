"""The state of Megatron's optimizers."""
