"""What only makes the ghost quicker. tests/ghost/test_plain.py compares each with slot.py."""
