"""The acceptance test that ``npu-adapter check`` runs on a card. It has no public interface."""
