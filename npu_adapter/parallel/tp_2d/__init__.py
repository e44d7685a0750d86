"""2D tensor parallelism: Megatron's tensor-parallel group as a grid of X by Y ranks."""
