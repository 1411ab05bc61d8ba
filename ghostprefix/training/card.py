"""The model card of a finished run."""

import json
import re
from pathlib import Path

from huggingface_hub import ModelCardData

from ..ghost import formula
from ..output.text import printable
from ..plugins.cards import set_note
from .history import CURVE_FILE
from .job import Job

_SETTINGS = """n learn_n refit lora load_in_4bit assistant_only penalty lr batch_size seq_len seed dtype processes
overrides""".split()


def write_card(folder: Path, job: Job, results: str) -> None:
    source, is_adapter = job.source, (folder / "adapter_config.json").exists()
    metadata = ModelCardData(
        library_name="peft" if is_adapter else "transformers",
        base_model=None if Path(source.name).exists() else source.name,  # the hub takes no path
        pipeline_tag="text-generation",
        tags=["ghostprefix"],
    )
    settings = [
        f"{name}: {json.dumps(job.identity[name], ensure_ascii=False)}" for name in _SETTINGS if name in job.identity
    ]
    sections = {
        "Base model": source.name + (f" at {job.loading.revision}" if job.loading.revision else ""),
        "Data": job.description,
        "Settings": "\n".join(settings),
        "Results": results,
    }
    title = formula(job.identity["n"], job.identity["learn_n"]) if job.identity["n"] else "stock softmax"
    parts = [f"# A model with {title}, from `ghostprefix {job.command}`"]
    parts += [f"## {heading}\n\n{_verbatim(text)}" for heading, text in sections.items()]
    parts += [f"![The loss by step]({CURVE_FILE})"] * (folder / CURVE_FILE).exists()
    (folder / "README.md").write_text(f"---\n{metadata.to_yaml()}\n---\n" + "\n\n".join(parts) + "\n", encoding="utf-8")
    set_note(folder / "README.md", needs_ghost=bool(job.identity["n"]) and not source.is_export)


def _verbatim(text: str) -> str:
    """Names of files and columns must not become Markdown."""
    return re.sub("^", "    ", printable(text, keep="\n"), flags=re.MULTILINE)
