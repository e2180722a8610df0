"""The mixture models: likelihoods, M-steps, derivatives, starts and simulation.

Axes are named alike throughout: B runs (restarts, replicates or profile points), K components,
q parameters of one component, P parameters in all, n rows, d features. Parameters are
(B, K, q). Arrays over rows are (..., K, B, n), so that NumPy's inner loops run along the rows.
"""
