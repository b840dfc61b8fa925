"""The harness that times and checks layers, for `needlefish bench` and for benchmarks/."""
