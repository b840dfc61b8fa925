"""The format of the compressed-tensors package, which llm-compressor writes."""
