"""`refit`: move a pretrained model's attention sink to the ghost. Start with refit.py; choosing.py has the steps."""
