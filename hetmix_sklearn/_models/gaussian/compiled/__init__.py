"""The compiled pass of a Gaussian mixture. Only `backend` can be imported without numba."""
