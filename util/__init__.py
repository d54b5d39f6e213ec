"""General utilities: errors, atomic writes, settings, seeds, hardware queries and private torch names."""
