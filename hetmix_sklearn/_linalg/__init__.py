"""Symmetric matrices: packed, checked, and as parameters that stay positive semi-definite."""
