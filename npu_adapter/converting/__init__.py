"""The logic of ``import`` and ``export``: between Hugging Face and ``pretrain_gpt.py``."""
