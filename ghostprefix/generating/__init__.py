"""`generate`: continue a prompt, also past the context under a sliding window."""
