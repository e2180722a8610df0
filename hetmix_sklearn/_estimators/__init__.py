"""The scikit-learn estimators: validate, build a model, call the engine, publish attributes."""
