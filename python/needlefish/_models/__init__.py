"""Converts the float layers of a model, whether it is from Transformers or not, in place."""
