"""The packed vision transformer, its pretraining decoders, and importers for other libraries' checkpoints."""
