"""The command line. Commands import torch only when they run, which keeps `--help` quick."""

from . import commands as commands
from .terminal import main as main
