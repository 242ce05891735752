"""The page that `draw` writes."""
