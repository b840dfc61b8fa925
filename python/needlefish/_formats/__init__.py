"""The checkpoint formats, which `registry` lists. They know nothing of Transformers."""
