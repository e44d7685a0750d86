"""Private: what the checkpoint patches do. Nothing here imports Megatron at module level."""
