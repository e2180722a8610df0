"""Gaussian components observed with known Gaussian errors."""
