"""A regression on covariates that are seen with errors, and whose true values are a mixture."""
