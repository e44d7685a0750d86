"""What verl needs on an NPU without MindSpeed."""
