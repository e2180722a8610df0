"""Errors that travel with the data: `Measurements`, the transformers, and the guard."""
