from typing import Any

import click

from .. import defaults
from . import options, terminal


@click.command()
@click.argument("model")
@options.output_dir()
@click.option(
    "--activations",
    type=click.Choice(["linear", "all"]),
    default=defaults.QUANTIZE_ACTIVATIONS,
    help="Round the inputs of the linear maps, or also their outputs and the residual sums.",
)
@click.option("--symmetric", is_flag=True, help="Use signed bytes without zero points, as some NPUs need.")
@options.flag("--no-ghost", "ghost", callback=lambda *given: not given[-1], help="Write a control with stock softmax.")
@click.option("--data", metavar="DATA", help="Calibrate on this.  [default: the model's own samples]")
@options.tokens("--tokens", defaults.QUANTIZE_TOKENS, "Calibrate")
@click.option("--eval-data", metavar="DATA", help="Score on this.  [default: DATA's end, or Python's reference text]")
@options.tokens("--eval-tokens", defaults.QUANTIZE_EVAL_TOKENS, "Score")
@options.seq_len
@options.reading
@options.seed
@options.allow_untested
@options.revision
@options.trust_remote_code
@options.as_json
def quantize(model: str, as_json: bool, **arguments: Any) -> None:
    """Write MODEL in 8 bits for ONNX Runtime.

    A stock model's sink first becomes the ghost. The folder opens in onnxruntime-genai.
    """
    recipe = options.recipe("quantize")
    result = recipe.quantize(model, **arguments)
    terminal.show(result, f"{recipe.summary(result)}\nSaved in {arguments['output_dir']}", as_json)
    for warning in result["warnings"]:
        terminal.echo(warning, err=True)
