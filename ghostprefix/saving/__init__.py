"""The record which says that a model needs the ghost, its state in memory, and the patches that honour it."""
