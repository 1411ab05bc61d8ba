"""Other people's 8-bit models, and the runners that time all of them alike. rivals.py uses it."""

import json
import re
import subprocess
import sys
import time
from collections import defaultdict
from statistics import median

import numpy as np
import onnxruntime_genai as og
import torch

LENGTHS, NEW_TOKENS, ROUNDS = (128, 1024), 24, 3


def run(*command):
    done = subprocess.run([*map(str, command)], capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(done.stderr[-2000:])
    return done


def build_for_genai(weights, folder, *options):
    """The builder's fastest 8-bit model: activations are rounded as they come, and the products are integers."""
    if not (folder / "genai_config.json").exists():
        settings = "-p", "int8", "-e", "cpu", "-c", folder / "cache", "--extra_options", "accuracy_level=4"
        run(sys.executable, "-m", "onnxruntime_genai.models.builder", "-i", weights, "-o", folder, *settings, *options)
    return folder


def build_for_llama_cpp(weights, file, converter):
    if not file.exists():
        run(sys.executable, converter, weights, "--outtype", "q8_0", "--outfile", file)
    return file


def in_genai(folder):
    config = og.Config(str(folder))
    options = {"intra_op_num_threads": torch.get_num_threads()}
    config.overlay(json.dumps({"model": {"decoder": {"session_options": options}}}))
    return og.Model(config)


def generator_for(model, length, **options):
    params = og.GeneratorParams(model)
    params.set_search_options(max_length=length + 1, min_length=length, do_sample=False, **options)
    return og.Generator(model, params)


def logits_in_genai(model, ids):
    generator = generator_for(model, ids.shape[1])
    generator.append_tokens(ids[0].numpy())
    return torch.tensor(generator.get_output("logits"))


def speeds_in_genai(folders, chunk):
    """Return each model's tokens a second. They take turns, and read a prompt whole or in chunks, as is faster."""
    models, seconds = {name: in_genai(folder) for name, folder in folders.items()}, defaultdict(list)
    for length, chunk_size in [(x, size) for x in LENGTHS for size in {x, min(x, chunk)}] * ROUNDS:
        for name, model in models.items():
            time.sleep(0.1)  # for the last model's threads to stop spinning
            generator, times = generator_for(model, length + NEW_TOKENS, chunk_size=chunk_size), [time.perf_counter()]
            generator.append_tokens(np.arange(1000, 1000 + length))
            for _ in range(NEW_TOKENS):
                generator.generate_next_token()
                times.append(time.perf_counter())
            seconds[name, length, chunk_size].append(times[1] - times[0])
            seconds[name, length] += np.diff(times[1:]).tolist()
    return {
        name: [x / min(median(seconds[name, x, size]) for size in (x, min(x, chunk))) for x in LENGTHS]
        + [1 / median(seconds[name, x]) for x in LENGTHS]
        for name in models
    }


def speeds_in_llama_cpp(file, programs):
    """Return the tokens a second with whichever attention is faster."""

    def best(*options):
        settings = "-m", file, "-t", torch.get_num_threads(), "-r", ROUNDS, "-fa", "0,1", "-dev", "none", "-o", "json"
        return max(
            median(x["samples_ts"]) for x in json.loads(run(programs / "llama-bench", *settings, *options).stdout)
        )

    return [best("-p", x, "-n", 0) for x in LENGTHS] + [best("-p", 0, "-n", NEW_TOKENS, "-d", x) for x in LENGTHS]


def perplexity_in_llama_cpp(file, programs, text, length, count):
    """It scores only the second half of each sequence."""
    settings = "-c", length, "-b", length, "--chunks", count, "-t", torch.get_num_threads(), "-dev", "none"
    said = run(programs / "llama-perplexity", "-m", file, "-f", text, "--no-escape", *settings)
    return float(re.search(r"PPL = ([\d.]+)", said.stdout + said.stderr)[1])
