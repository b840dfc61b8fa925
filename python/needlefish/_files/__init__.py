"""A checkpoint's files: where they are, their settings and tensors, and writing them safely."""
