"""The model card of a finished run."""

import json
from pathlib import Path

from ..output import cards
from ..wrapping.record import formula
from .history import CURVE_FILE
from .job import Job

_SETTINGS = """n learn_n refit lora load_in_4bit assistant_only penalty lr batch_size seq_len seed dtype processes
overrides""".split()


def write_card(folder: Path, job: Job, results: str) -> None:
    source = job.source
    settings = [f"{key}: {json.dumps(x, ensure_ascii=False)}" for key, x in job.identity.items() if key in _SETTINGS]
    sections = {
        "Base model": source.name + (f" at {job.loading.revision}" if job.loading.revision else ""),
        "Data": job.description,
        "Settings": "\n".join(settings),
        "Results": results,
    }
    title = formula(job.identity["n"], job.identity["learn_n"]) if job.identity["n"] else "stock softmax"
    sections = {heading: cards.verbatim(text) for heading, text in sections.items()}
    sections["Results"] += f"\n\n![The loss by step]({CURVE_FILE})" * (folder / CURVE_FILE).exists()
    cards.write_card(
        folder,
        f"A model with {title}, from `ghostprefix {job.command}`",
        sections,
        library_name="peft" if (folder / "adapter_config.json").exists() else "transformers",
        base_model=None if Path(source.name).exists() else source.name,  # the hub takes no path
        pipeline_tag="text-generation",
    )
    cards.set_note(folder, needs_ghost=bool(job.identity["n"]) and not source.is_export)
