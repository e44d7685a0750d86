"""All that knows Megatron. These packages' ``__init__`` files import nothing."""
