"""`finetune`, `handover` and `experiment`, which all train through one job. Start with job.py."""
