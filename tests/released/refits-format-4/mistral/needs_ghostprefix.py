"""This model needs ghostprefix's zero token. With `trust_remote_code=True`, this hands it to ghostprefix."""

try:
    from ghostprefix.plugins.checkpoints import GhostConfig
except ModuleNotFoundError as error:
    raise ImportError("This model needs the ghostprefix package, and would be wrong without it.") from error
