"""The folder that ``npu-adapter exec`` puts on PYTHONPATH. Anything here would shadow a module."""
