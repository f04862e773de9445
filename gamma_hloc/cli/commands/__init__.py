"""One module per command, with `HELP`, `add_arguments` and `run`. Only `run` imports heavy libraries."""
