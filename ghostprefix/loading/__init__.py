"""Turn a hub name or a folder into a model. Start with source.py."""
