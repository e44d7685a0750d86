"""Writing and reading Megatron's checkpoints."""
