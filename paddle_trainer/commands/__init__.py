"""One module for each command. Each has `add_arguments(parser)` and `main(options) -> int`, and loads quickly."""
