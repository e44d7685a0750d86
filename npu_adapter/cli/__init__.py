"""The ``npu-adapter`` command. Its modules are private; docs/command_line.md is its manual."""
