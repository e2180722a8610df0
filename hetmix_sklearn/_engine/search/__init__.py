"""The search for the highest of many maxima."""
