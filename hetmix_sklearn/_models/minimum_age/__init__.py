"""The minimum age model: a share of the true values at a minimum, and the rest above it."""
