"""Measure what `ghostprefix.refit` costs a model, on texts that it was not chosen on.

python benchmarks/refit.py MODEL TEXT... [--lengths 256 2048] [--tokens 8192] [--bos] [--context 131072]
"""

import argparse
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from tokenizers.processors import TemplateProcessing
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import ghostprefix
from ghostprefix.data.corpus import Corpus
from ghostprefix.output.text import markdown_table
from ghostprefix.running import largest_activations, scores_of

QUESTIONS = [
    "How do vaccines work?",
    "Write a haiku about autumn.",
    "What is 17 times 23?",
    "Suggest a name for a bakery, and say why.",
    "Write a SQL query that counts orders by customer.",
    "Summarize the plot of Hamlet.",
    "I feel tired all the time. What should I do?",
    "Translate 'good morning' into French.",
]
NAMES = "John Mary David Sarah Peter Anna James Tom Paul Michael Robert Jane Mark Alice Jack Emma George Lucy Henry Sam"
# Each asks for the name that is its second token. Perplexity hides a loss there.
PROMPTS = [
    f"{first} {{}}{rest}"
    for first in ("Then", "When")
    for rest in (
        " called me. I said hello to",
        " went to the shop. The person who went to the shop was",
        " gave me a book. I got the book from",
    )
]


def recall(model, tokenizer):
    """Return how many prompts give their own name the highest score of all the names."""
    names, right = NAMES.split(), 0
    answers = [tokenizer(f" {name}", add_special_tokens=False)["input_ids"][0] for name in names]
    for prompt in PROMPTS:
        rows = [tokenizer(prompt.format(name))["input_ids"] for name in names]
        for length in set(map(len, rows)):
            alike = torch.tensor([index for index, row in enumerate(rows) if len(row) == length])
            logits = model(torch.tensor([rows[index] for index in alike]), logits_to_keep=1).logits
            right += int((logits[:, -1, answers].argmax(-1) == alike).sum())
    return right


def own_answers(model, tokenizer):
    """Return chats that the model has answered greedily, each with the place where its answer starts."""
    chats = []
    for question in QUESTIONS if tokenizer.chat_template else ():
        turns = [{"role": "user", "content": question}]
        prompt = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_dict=True, return_tensors="pt")
        chats.append((model.generate(**prompt, max_new_tokens=64, do_sample=False), prompt["input_ids"].shape[1]))
    return chats


def peak(model, rows):
    with largest_activations(model) as peaks:
        for ids in rows:
            model(ids)
    return max(peaks)


def measure(model, corpora, special_rows, chats):
    scores = {name: scores_of(model, corpus) for name, corpus in corpora.items()}
    peaks = {"on the texts": max(each.largest_activation for each in scores.values())}
    peaks |= {name: peak(model, rows) for name, rows in special_rows.items() if rows}
    answers = [model(ids).logits[0, start - 1 : -1].log_softmax(-1) for ids, start in chats]
    return {name: each.perplexity for name, each in scores.items()}, peaks, answers


def timed(function):
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("texts", nargs="+", type=Path)
    parser.add_argument("--lengths", nargs="+", type=int, default=[256, 2048])
    parser.add_argument("--tokens", type=int, default=8192, help="Score this many of each text, at each length.")
    parser.add_argument("--bos", action="store_true", help="Have the tokenizer put its end of text first, as a BOS.")
    parser.add_argument("--context", type=int, help="State this context in the model's config.")
    parser.add_argument("--scaled", action="store_true", help="Scale its rotations to that context, as Llama 3.1 does.")
    parser.add_argument("--max-length", type=int, help="Tell the refit that no text is longer.")
    parser.add_argument("--n", type=float, default=1)
    parser.add_argument("--dtype", default="float32")
    options = parser.parse_args()
    config = AutoConfig.from_pretrained(options.model)
    if options.scaled:
        own = config.max_position_embeddings
        config.rope_parameters |= {"rope_type": "llama3", "factor": options.context / own, "low_freq_factor": 1.0}
        config.rope_parameters |= {"high_freq_factor": 4.0, "original_max_position_embeddings": own}
    if options.context:
        config.max_position_embeddings = options.context
    model = AutoModelForCausalLM.from_pretrained(options.model, config=config, dtype=options.dtype)
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    end, end_id = tokenizer.eos_token, tokenizer.eos_token_id
    if options.bos:
        tokenizer.backend_tokenizer.post_processor = TemplateProcessing(f"{end} $A", special_tokens=[(end, end_id)])
    corpora = {
        f"{text.name}, {length:,}": Corpus(
            text, tokenizer, length, max_tokens=max(options.tokens // length, 1) * length
        )
        for text in options.texts
        for length in options.lengths
    }
    starts = [corpus[0]["input_ids"][None, 1:33] for corpus in corpora.values()][:: len(options.lengths)]
    chats = own_answers(model, tokenizer)
    special_rows = {
        "behind a BOS": [F.pad(ids, (1, 0), value=end_id) for ids in starts],
        "after an end of text": [torch.cat([F.pad(ids, (0, 1), value=end_id), ids.flip(1)], 1) for ids in starts],
        "in chats": [ids for ids, _ in chats],
    }
    stock = measure(model, corpora, special_rows, chats)
    recalled = recall(model, tokenizer)
    a_pass = min(timed(lambda: model(torch.arange(256)[None], use_cache=False)) for _ in range(2))
    seconds = timed(lambda: ghostprefix.refit(model, tokenizer, n=options.n, max_length=options.max_length))
    refitted = measure(model, corpora, special_rows, chats)

    print(f"{options.model}: the refit took {seconds:.0f} s, or {seconds / a_pass:.0f} passes of 256 tokens.\n")
    rows = [
        [name, f"{stock[0][name]:.2f}", f"{new:.2f}", f"{new / stock[0][name] - 1:+.1%}"]
        for name, new in refitted[0].items()
    ]
    print(markdown_table([["perplexity", "stock", "refitted", "cost"], *rows]), "\n")
    rows = [[name, f"{stock[1][name]:,.0f}", f"{new:,.0f}"] for name, new in refitted[1].items()]
    print(markdown_table([["largest activation", "stock", "refitted"], *rows]), "\n")
    count = len(PROMPTS) * len(NAMES.split())
    print(f"Of {count} names that are a second token, it recalls {recall(model, tokenizer)}, and stock {recalled}.")
    if chats:
        new, old = torch.cat(refitted[2]), torch.cat(stock[2])
        divergence = F.kl_div(new, old, reduction="batchmean", log_target=True)
        same = (new.argmax(-1) == old.argmax(-1)).float().mean()
        print(
            f"On {len(new)} tokens of its own answers, KL from stock is {divergence:.3f}, and {same:.0%} stay on top."
        )


if __name__ == "__main__":
    main()
