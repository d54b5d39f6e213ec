"""The configuration, setup functions and callbacks of fine-tuning."""
