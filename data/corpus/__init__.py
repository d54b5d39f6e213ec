"""Pretraining corpora: raw text is prepared once into memory-mapped files. `prepare.py` is the entry point."""
