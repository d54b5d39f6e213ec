"""The included model. This is a model directory, and a package only so that it is installed."""
