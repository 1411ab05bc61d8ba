"""Faster ways to do what slot.py does. tests/ghost/test_plain.py compares each with it."""
