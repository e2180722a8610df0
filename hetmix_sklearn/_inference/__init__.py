"""Uncertainty for any fitted `Mixture`: information, intervals, bootstraps and tests."""
