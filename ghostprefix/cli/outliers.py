from typing import Any

import click

from .. import defaults
from . import options, terminal


@click.command()
@click.argument("models", metavar="MODEL...", nargs=-1, required=True)
@click.option("--data", metavar="DATA", help="Measure on this text.  [default: Python's reference text]")
@click.option("--calibration-data", metavar="DATA", help="Take ranges from this.  [default: Python's reference text]")
@options.seq_len
@options.tokens("--tokens", defaults.OUTLIERS_TOKENS, "Measure")
@click.option("--compare", is_flag=True, help="Show each model both without and with the ghost.")
@click.option("--layers", "by_layer", is_flag=True, help="Add a table by layer.")
@options.plot
@options.reading
@options.refit()
@options.common
def outliers(models: tuple[str, ...], by_layer: bool, as_json: bool, **arguments: Any) -> None:
    """Measure outliers, sinks and the cost of quantization.

    A model saved with the ghost runs with it, and any other runs stock softmax. An int8 folder gets its
    perplexity, beside that of its source.
    """
    recipe = options.recipe("outliers")
    results = recipe.compare_outliers(models, progress=True, **arguments)
    terminal.show({"models": results}, recipe.tables(results, by_layer=by_layer), as_json)
