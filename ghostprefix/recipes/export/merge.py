"""`export --merge`: one checkpoint in the source's own architecture, which keeps its ghost from ghostprefix."""

import shutil
from pathlib import Path

from ...models.loading import LoadOptions
from ...models.merging import merged
from ...models.source import Source
from ...output.cards import set_note, verbatim, write_card
from ...output.files import writing
from ...wrapping.generation import keep_saveable
from ...wrapping.record import Record
from ...wrapping.state import active_ghost
from ..verify import Check, Report
from .expected import Expected, varied_ids


def write_merged(source: Source, loading: LoadOptions, folder: Path) -> Report:
    """Write the merged checkpoint, reload it and compare it with its source.

    An adapter that was trained without the ghost gets none, unless `n` asks for it.
    """
    tokenizer, n = source.tokenizer(), loading.n or source.saved_n
    model, expected = Expected.with_its_model(source, loading, n, in_float32=source.adapter is not None)
    record = ghost.record_to_save if (ghost := active_ghost(model)) else None
    keep_saveable(model := merged(model))
    with writing(folder):
        model.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        for file in source.processor_files():
            shutil.copyfile(file, folder / file.name)
        title = f"A model with {record.formula if record else 'stock softmax'}"
        sections = {"Source": f"{verbatim(source.name)}\n\nIts adapter, if it had one, is merged into the weights."}
        write_card(folder, title, sections, library_name="transformers")
        set_note(folder, needs_ghost=bool(record))
    del model
    written = Source.open(folder, trust_remote_code=loading.trust_remote_code)
    is_same = written.record == record
    checks = [Check("as the source: record", float(not is_same), 0.0, is_same)]
    checks += expected.checks(
        written.model(dtype="auto").to(loading.target), varied_ids(written.tokenizer()), record or Record()
    )
    return Report(source.name, n, tuple(checks), bool(record and record.learn_n))
