"""The blocks that model families share. They hold weights; all that changes arrives in a `Batch`."""
