"""`verify`: prove that a model under the ghost equals explicit softmax_1. Start with verify.py."""
