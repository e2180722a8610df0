"""Components that are generalised linear models."""
