"""Measurements of speed, memory and statistical calibration. Run `python -m benchmarks --help`."""
