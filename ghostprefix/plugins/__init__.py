"""The modules that a saved folder's remote code imports."""
