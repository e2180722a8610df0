"""What every model is made of: blocks of rows, parameters, and the mixture around components.

Axes are named alike throughout: B runs (restarts, replicates or profile points), R replicates,
K components, q parameters of one component, P parameters in all, Q estimates, n rows, d features.
Parameters are (B, K, q). Arrays over rows are (..., K, B, n), so that NumPy's inner loops run
along the rows.
"""
