"""The configuration, setup functions and callbacks of pretraining."""
