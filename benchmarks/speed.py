"""Time and peak memory of the ghost and its baselines, over stock SDPA. docs/results.md has the method."""

import copy
import random
import runpy
import time
from functools import partial
from itertools import accumulate
from pathlib import Path
from statistics import median

import baselines
import click
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache, LlamaConfig, StaticCache

import ghostprefix
from ghostprefix.ghost import cache_name_of
from ghostprefix.measuring.blocks import blocks_of
from ghostprefix.output import figures

EXAMPLE = runpy.run_path(str(Path(__file__).parents[1] / "examples/own_gpt.py"))
GPT = EXAMPLE["GPT"]
STOCK, CONTROL, GHOST, REFITTED = "stock", "stock again", "ghostprefix", "refitted"
MONITORS = {"with a monitor": {}, "and its attention": {"attention": True}}


class ByHand(EXAMPLE["Block"]):
    def attend(self, query, key, value):
        later = query.new_ones(query.shape[2], key.shape[2], dtype=torch.bool).triu(1)
        return (query @ key.mT / query.shape[-1] ** 0.5).masked_fill(later, -torch.inf).softmax(-1) @ value


def random_ids(model, *shape):
    return torch.randint(1000, shape, generator=torch.Generator().manual_seed(0)).to(model.device)


def training(batch, length, *, padded=False, documents=1):
    def prepare(model):
        inputs = {"input_ids": random_ids(model, batch, length), "use_cache": False}
        positions = torch.arange(length, device=model.device)
        if padded:
            lengths = torch.linspace(length // 4, length, batch, device=model.device)
            inputs["attention_mask"] = (positions < lengths[:, None]).long()
        if documents > 1:
            inputs["position_ids"] = (positions % (length // documents))[None]

        def step():
            output = model.base_model(**inputs).last_hidden_state
            output.float().square().mean().backward()
            model.zero_grad()
            return output.detach()

        model.train().get_input_embeddings().requires_grad_(False)
        return step

    return prepare


def own_training(length):
    def prepare(model):
        ids = torch.randint(256, (1, length), generator=torch.Generator().manual_seed(0)).to(model.positions.device)

        def step():
            output = model(ids)
            output.float().square().mean().backward()
            model.zero_grad()
            return output.detach()

        return step

    return prepare


def monitored(step, model, **options):
    def watched():
        with ghostprefix.Monitor(model, **options) as monitor:
            output = step()
            monitor.read()
        return output

    return watched


def prefill(length):
    def prepare(model):
        ids = random_ids(model.eval(), 1, length)
        return torch.no_grad()(lambda: model.base_model(ids, use_cache=True).last_hidden_state)

    return prepare


def decoding(length):
    def prepare(model):
        config, ids, cache = model.config, random_ids(model.eval(), 1, 1), DynamicCache(config=model.config)
        torch.manual_seed(0)
        for layer in range(config.num_hidden_layers):
            states = torch.randn(2, 1, config.num_key_value_heads, length - 1, config.head_dim)
            cache.update(*states.to(model.device, model.dtype), layer)

        with torch.no_grad():
            model(ids, None, None, cache)
        start = [dict(vars(layer)) for layer in cache.layers]

        @torch.no_grad()
        def step():
            for layer, state in zip(cache.layers, start, strict=True):
                vars(layer).update(state)
            return model(ids, None, None, cache).logits

        return step

    return prepare


def static_decoding(slots):
    def prepare(model):
        ids, cache = random_ids(model.eval(), 1, 128), StaticCache(config=model.config, max_cache_len=slots)
        with torch.no_grad():
            model(ids, None, None, cache)

        @torch.no_grad()
        def step():
            logits = model(ids[:, :1], None, None, cache).logits
            cache.crop(-1)
            return logits

        return step

    return prepare


def generating(slots):
    def prepare(model):
        ids, options = random_ids(model.eval(), 1, 16), {"max_new_tokens": 24, "min_new_tokens": 24, "do_sample": False}
        options |= {"return_dict_in_generate": True, "output_logits": True, "disable_compile": True, "pad_token_id": 0}

        def step():
            cache = StaticCache(config=model.config, max_cache_len=slots)
            name = cache_name_of(model) or "past_key_values"
            return model.generate(ids, **{name: cache}, **options).logits[0]

        return step

    return prepare


def random_llama(width, layers, heads):
    sizes = {"intermediate_size": width * 8 // 3, "num_attention_heads": heads, "num_key_value_heads": heads}
    torch.manual_seed(0)
    config = LlamaConfig(vocab_size=1000, hidden_size=width, num_hidden_layers=layers, **sizes)
    return AutoModelForCausalLM.from_config(config)


# name -> how to prepare it, its model, and its rounds as a multiple of --rounds
CASES = {
    "training, 512": (training(1, 512), "short", 5),
    "training, 2,048": (training(1, 2048), "short", 2),
    "training, 4,096": (training(1, 4096), "short", 1),
    "training, 4 x 512 padded": (training(4, 512, padded=True), "short", 2),
    "training, 2,048 packed": (training(1, 2048, documents=8), "short", 2),
    "training a GPT of one's own, 512": (own_training(512), "own", 5),
    "training a GPT of one's own, 4,096": (own_training(4096), "own", 1),
    "training one that attends by hand, 512": (own_training(512), "by hand", 5),
    "training one that attends by hand, 2,048": (own_training(2048), "by hand", 1),
    "prefill, 2,048": (prefill(2048), "short", 3),
    "decoding, 128 cached": (decoding(128), "whole", 30),
    "decoding, 4,096 cached": (decoding(4096), "whole", 15),
    "decoding, narrow and deep": (decoding(128), "deep", 60),
    "decoding, static cache of 4,096": (static_decoding(4096), "static", 60),
    "24 tokens into a new static cache": (generating(4096), "static", 4),
}


def variants(model, wanted):
    """Copies that share their weights, so that none is luckier in memory than another."""

    def twin(implementation="sdpa"):
        other = copy.deepcopy(model, {id(p): p for p in model.parameters()})
        if not is_own:
            other.config._attn_implementation = implementation
        return other

    is_own = isinstance(model, GPT)
    inputs = torch.zeros(1, 2, dtype=torch.long, device=next(model.parameters()).device)
    wrap = partial(ghostprefix.wrap, inputs=inputs)
    found = {STOCK: twin(), CONTROL: twin(), GHOST: wrap(twin())}
    if "n" in wanted:
        # A hair from 1, so that they take the path of any n and still give the same output.
        found["n not whole"] = wrap(twin(), n=1 + 1e-9)
        found["n learned"] = wrap(twin(), learn_n=True)
    if "monitor" in wanted:
        found |= {name: wrap(twin()) for name in MONITORS}
    if "rivals" in wanted and not is_own:
        found |= {label: twin(name) for label, name in baselines.register().items()}
    return found


def seconds(step, device):
    synchronize = getattr(torch, device.type).synchronize
    synchronize()
    start = time.perf_counter()
    step()
    synchronize()
    return time.perf_counter() - start


def peak_bytes(step, device):
    """Of the tensors that the step allocates."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        step()
        return torch.cuda.max_memory_allocated() - before
    with torch.profiler.profile(profile_memory=True) as profile:
        step()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))


def measure(models, prepare, rounds, device):
    """Each variant's time and peak memory over stock's. Rounds are shuffled, and compared within a round."""
    steps = {name: prepare(model) for name, model in models.items()}
    steps |= {name: monitored(steps[name], models[name], **MONITORS[name]) for name in MONITORS if name in steps}
    outputs = {name: step().float() for name, step in steps.items()}  # also the warm-up
    distances = {name: (output - outputs[GHOST]).norm() for name, output in outputs.items()}
    for name in steps.keys() - {STOCK, CONTROL, REFITTED}:
        if not distances[name] < distances[STOCK] / 4:
            click.echo(f"{name} does not compute softmax_1 here, and is left out", err=True)
            del steps[name]
    slow = baselines.register()
    ratios, stock_times = {name: [] for name in steps}, []
    for index in range(rounds):
        names = [name for name in steps if name not in slow or index % 4 == 0]
        times = {name: seconds(steps[name], device) for name in random.sample(names, len(names))}
        stock_times.append(times[STOCK])
        for name, elapsed in times.items():
            ratios[name].append(elapsed / times[STOCK])
    weights = sum(p.nbytes for block in blocks_of(models[STOCK]) for p in block.module.parameters())
    peaks = {name: weights + peak_bytes(step, device) for name, step in steps.items()}
    stock = f"{1000 * median(stock_times):,.0f} ms", f"{peaks[STOCK] / 2**20:,.0f} MiB"
    return stock, {name: (median(ratios[name]), peaks[name] / peaks[STOCK]) for name in steps if name != STOCK}


def print_tables(results, names):
    for column, title in enumerate(("time", "peak memory")):
        click.echo(f"\n| {title} | stock | {' | '.join(names)} |\n|---|{'---:|' * (1 + len(names))}")
        for case, (stock, ratios) in results.items():
            cells = (f"{ratios[name][column]:.3f}" if name in ratios else "n/a" for name in names)
            click.echo(f"| {case} | {stock[column]} | {' | '.join(cells)} |")


def draw(results, names, path):
    figure = figures.new_figure(9, 6)
    axes = figure.subplots()
    for index, (name, colour) in enumerate(zip(names, ("grey", *figures.COLOURS), strict=False)):
        values = [ratios.get(name, [torch.nan])[0] for _, ratios in results.values()]
        axes.barh(
            [row + index / (len(names) + 1) for row in range(len(results))],
            values,
            1 / (len(names) + 1),
            color=colour,
            label=name,
        )
    axes.set_yticks([row + 0.33 for row in range(len(results))], results)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.invert_yaxis()
    figures.tidy(axes, "Time over stock SDPA (lower is better)", "ratio")
    figure.legend(loc="outside right upper", frameon=False)
    figures.save(figure, path)


@click.command(context_settings={"show_default": True})
@click.option("--model", "name", default="HuggingFaceTB/SmolLM2-135M", help="A LLaMA.")
@click.option("--device", type=torch.device, default="cpu")
@click.option("--dtype", type=click.Choice(["float32", "bfloat16", "float16"]), default="float32")
@click.option("--layers", default=2, help="For training and prefill. Decoding runs them all.")
@click.option("--rounds", default=8, help="For the slowest case. Quicker ones get more.")
@click.option("--only", default="", help="Run the cases whose names hold this.")
@click.option(
    "--with", "others", default="refit,n,monitor,rivals", help="What to run beside a whole n. Rivals are slow."
)
@click.option("--plot", type=Path)
def main(name, device, dtype, layers, rounds, only, others, plot):
    whole = AutoModelForCausalLM.from_pretrained(name, dtype=getattr(torch, dtype)).to(device)
    short = copy.deepcopy(whole)
    short.model.layers, short.config.num_hidden_layers = short.model.layers[:layers], layers
    kinds = {"whole": whole, "short": short, "deep": random_llama(32, 32, 4), "static": random_llama(576, 3, 9)}
    kinds["own"] = GPT(width=576, heads=9, layers=layers, length=4096)
    kinds["by hand"] = GPT(width=576, heads=9, layers=layers, length=2048, block=ByHand)
    models, results = {kind: variants(model.to(device, whole.dtype), others) for kind, model in kinds.items()}, {}
    if "refit" in others:
        refitted = copy.deepcopy(whole)
        ghostprefix.refit(refitted, AutoTokenizer.from_pretrained(name))
        for kind in ("whole", "short"):
            twin = models[kind][REFITTED] = copy.deepcopy(refitted)
            twin.model.layers = twin.model.layers[: (count := kinds[kind].config.num_hidden_layers)]
            twin.config.num_hidden_layers = count
            twin.load_state_dict(kinds[kind].state_dict(keep_vars=True), assign=True)
    for case, (prepare, kind, multiple) in CASES.items():
        if only in case:
            click.echo(case, err=True)
            results[case] = measure(models[kind], prepare, rounds * multiple, device)
    names = list(models["whole"])[1:]
    print_tables(results, names)
    if plot:
        draw(results, names, plot)


if __name__ == "__main__":
    main()
