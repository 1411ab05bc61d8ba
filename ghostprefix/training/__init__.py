"""Training on transformers' Trainer, in a folder that survives being killed. Start with job.py."""
