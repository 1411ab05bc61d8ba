"""The hooks that give a transformers model the ghost: its anatomy, its attention, its guards and its fast paths."""
