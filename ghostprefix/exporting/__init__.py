"""`export`: turn the ghost into a token, or the sinks, of an ordinary checkpoint. Start with export.py."""
