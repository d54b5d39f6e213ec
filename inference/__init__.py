"""Loading, saving and running trained models: embedding, prediction, probes and visualization."""
