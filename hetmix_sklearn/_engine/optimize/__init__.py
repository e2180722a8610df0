"""From a start to the maximum above it, for any `Mixture`."""
