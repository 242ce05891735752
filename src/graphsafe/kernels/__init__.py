"""The engine's operators. Each has a Triton form in `gpu`, and a plain PyTorch twin for other devices."""
