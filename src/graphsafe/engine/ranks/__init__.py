"""Tensor parallelism. The first rank schedules, and gives the others the orders that its own device gets."""
