"""Time and peak memory of `verify` on a randomly initialised bfloat16 LLaMA."""

import resource
import time
import zlib

import click
import torch
from transformers import AutoModelForCausalLM, LlamaConfig

import ghostprefix

SIZES = {
    "1B": {"hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 22, "num_key_value_heads": 4},
    "7B": {},  # LlamaConfig's defaults
}


@click.command()
@click.argument("size", type=click.Choice(list(SIZES)))
@click.option("--device", default="cpu")
def main(size, device):
    torch.manual_seed(0)
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(LlamaConfig(**SIZES[size]), dtype=torch.bfloat16)

    def checksum():
        return [zlib.crc32(p.detach().cpu().view(torch.uint8).numpy()) for p in model.parameters()]

    before, start = checksum(), time.perf_counter()
    report = ghostprefix.verify(model, progress=True)
    elapsed, peak = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    click.echo(report)
    click.echo(f"{model.num_parameters() / 1e9:.1f}B parameters, {model.num_parameters() / 2**29:.1f} GiB of weights")
    click.echo(f"{elapsed:.0f} s, peak resident memory {peak:.1f} GiB, weights unchanged: {checksum() == before}")


if __name__ == "__main__":
    main()
