"""`experiment`: train the same model with stock softmax and with the ghost, over several seeds. Start with arms.py."""
