"""One folder for each model: its likelihood, starts, problem, faults and methods."""
