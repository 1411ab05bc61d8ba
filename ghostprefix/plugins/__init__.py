"""What saved folders import."""
