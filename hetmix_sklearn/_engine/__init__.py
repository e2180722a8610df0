"""Maximum likelihood for any `Mixture`: passes over the rows, the climb, and the search."""
