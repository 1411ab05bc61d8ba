"""The ghost in a model of one's own: any `nn.Module` that calls torch's attention. Start with hooks.py."""
