"""What a name points to, and how it is loaded, merged and run."""
