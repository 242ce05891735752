"""What a model remembers between steps, and the integers that keep track of it."""
