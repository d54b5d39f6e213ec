"""The `inkmae` command: argument parsing, and the small commands."""
