"""`wrap` and its kin (api.py), the record that says a model needs the ghost, and the patches that honour it."""
