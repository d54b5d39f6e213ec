"""The layers that tasks add on top of the encoder."""
