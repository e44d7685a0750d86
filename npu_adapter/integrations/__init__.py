"""The logic of the patches on other projects than Megatron and torch."""
