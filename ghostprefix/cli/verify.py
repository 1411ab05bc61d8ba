import sys
from dataclasses import replace
from typing import Any

import click

from . import options


@click.command()
@click.argument("model", required=False)
@click.option("--text", help="Check on this text instead of the built-in sentence.")
@options.n
@options.loading
@options.as_json
def verify(model: str | None, text: str | None, n: int | None, as_json: bool, **loading: Any) -> None:
    """Prove that the ghost equals explicit softmax_1.

    MODEL is a hub name or a folder. Without it, small built-in models are checked, offline.
    Exits with 0 for a pass, 1 for a failed or inconclusive check, and 2 for bad input.
    """
    if model is None and text is not None:
        raise click.UsageError("--text needs a MODEL: the built-in models have no tokenizer.")
    import torch

    from .. import verification
    from ..verification.builtin import verify_builtin

    loader = options.loader(loading)
    if model is None:
        report = verify_builtin(n=n, dtype=loader.dtype or torch.float32, device=loader.device)
    else:
        source = loader.open(model)
        loader.require_support(source, allow_untested=True)
        tokenizer = source.find_tokenizer()
        if tokenizer is None:
            if text is not None:
                raise click.UsageError(f"--text needs a tokenizer, and {model} has none.")
            click.echo(f"{model} has no tokenizer, so the input is random tokens.", err=True)
        wrapped = loader.model(source, n=n or source.saved_n or 1, allow_untested=True)
        report = verification.verify(wrapped, tokenizer=tokenizer, text=text, progress=True)
        report = replace(report, model=model)  # an adapter's config names its base
    if as_json:
        options.print_json(report.to_dict())
    else:
        click.echo(report)
    sys.exit(0 if report.passed else 1)
