"""The commands that try, score, export and quantize a run's result, of which only those that will work are named."""

import shlex
from contextlib import suppress
from pathlib import Path

from ..errors import InputError, UnsupportedModelError
from ..exporting.outlook import SINKS, stock_export_of
from ..ghost import is_encoder
from ..loading.source import Source
from ..output.text import table
from ..quantizing import quantize
from ..saving.stored import REFIT_FILE, read_refit


def next_steps(folder: str, *, trust_remote_code: bool) -> str:
    path = Path(folder) if Path(folder).name else Path(folder).resolve()
    source, out = Source.open(path, trust_remote_code=trust_remote_code), shlex.quote(str(path))
    if is_encoder(source.config):
        return f"Saved in {folder}\nTo use it, `import ghostprefix` before `from_pretrained`."
    if (path / "chat_template.jinja").exists():
        steps = [["To chat:", f"ghostprefix generate {out}"]]
    else:
        steps = [["To try it:", f"ghostprefix generate {out} 'Once upon a'"]]
    needs_ghost = bool(source.record) and not source.is_export
    if not (source.adapter or {}).get("lora_bias"):  # which the architecture may have no place for
        if source.adapter:
            steps.append(["To merge it:", f"ghostprefix export {out} -o {out}-merged --merge"])
        scored = f"pretrained={out}{'-merged' if source.adapter else ''}{' --trust_remote_code' if needs_ghost else ''}"
        steps.append(["To score it:", f"lm_eval --model hf --model_args {scored} --tasks hellaswag"])
    if source.record and needs_ghost:
        digest = source.record.refit_digest
        refit = read_refit(source.file(REFIT_FILE), digest, source.name) if digest else None
        with suppress(UnsupportedModelError):
            flag = " --sinks" if stock_export_of(source.skeleton(), source.record, refit) == SINKS else ""
            steps.append(["To export it:", f"ghostprefix export {out} -o {out}-stock{flag}"])
    with suppress(InputError, UnsupportedModelError):
        quantize.require_support(source)
        steps.append(["To run it in int8:", f"ghostprefix quantize {out} -o {out}-int8"])
    return f"Saved in {folder}\n{table(steps, 'll')}"
