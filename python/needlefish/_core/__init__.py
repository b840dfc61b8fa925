"""Weights, operators and modules. This package knows nothing of checkpoints or Transformers."""
