"""Full-size jobs on shapes alone, on top of the emulator. See docs/plan.md."""
