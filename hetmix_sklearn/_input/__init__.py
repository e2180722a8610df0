"""Readers and checks of what users pass: tables, labels, units, shapes and placeholders."""
