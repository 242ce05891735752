"""Follows the Python of an observed call, instruction by instruction, and accounts for all that it does."""
