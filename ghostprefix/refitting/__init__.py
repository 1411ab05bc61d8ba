"""Move a pretrained model's attention sink to the ghost. closed_form.py has the method."""
