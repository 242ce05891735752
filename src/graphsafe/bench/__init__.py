"""The benchmark behind every figure in docs/performance.md."""
