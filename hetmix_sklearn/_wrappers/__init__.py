"""Estimators that put a mixture to another use."""
