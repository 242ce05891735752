"""LLM inference on the runtime: scheduling on the host, and one graph a step on the device."""
