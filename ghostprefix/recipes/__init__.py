"""One module or folder for each command, which holds the Python function of that name."""
