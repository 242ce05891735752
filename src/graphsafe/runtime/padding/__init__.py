"""`buckets=`: padding a call, checking that this changes nothing, and cutting its results back."""
