from .cli.terminal import main

main(prog_name="ghostprefix")
