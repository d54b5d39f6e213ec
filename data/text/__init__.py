"""Rendering of text as strips of pixels. `renderer.py` is the entry point."""
