"""What users pass as rows: `Measurements`, its readers and checks, and the steps that make it."""
