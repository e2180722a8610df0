"""What all estimators share: the reader, the fit, its record, the tools and the report."""
