"""The optimizer, its parameter groups, the learning-rate schedule and the optimizer step."""
