"""The `feedline` command. Each subcommand is the function `command` in the file of its name."""

from __future__ import annotations

import atexit
import gc
import importlib
import io
import os
import sys

from feedline.errors import FeedlineError
from feedline.util.words import printable_lines

# Each command, with the arguments of the example that ends its help.
COMMANDS = {
    "init": "demo",
    "import": "megatron --to spec.yaml -- --data-path demo/data/code \\\n"
    "    --seq-length 128 --micro-batch-size 4 --global-batch-size 8 \\\n"
    "    --train-iters 100 --eval-iters 0 --split 100,0,0",
    "run": "demo/pipeline.yaml stages.batches.size=8 --steps 20",
    "validate": "configs --key data --all-choices",
    "plan": "demo/pipeline.yaml --world-size 8 --html plan.html",
    "peek": "demo/pipeline.yaml --step 10 --rank 3 --world-size 8",
    "find": "demo/pipeline.yaml --source prose --row 7",
    "graph": "demo/pipeline.yaml --format mermaid",
    "index": "demo/pipeline.yaml",
    "cache": "prune --all --dry-run",
    "export": "demo/pipeline.yaml --output prose --format parquet --to out",
    "stages": "pack",
    "schema": "> feedline.schema.json",
}
# What the light install, which is for validation, leaves out.
_HEAVY = ("torch", "numba", "llvmlite", "pyarrow", "PIL", "fsspec", "aiohttp", "yarl", "rich")


def main() -> None:
    """Exit with 0 if all is well, 1 for a fault in the spec or data, and 2 for wrong usage."""
    import typer

    from feedline.cli._help import Command

    if isinstance(sys.stdout, io.TextIOWrapper):
        # Results that go to a file are read back as UTF-8, whatever the locale.
        encoding = sys.stdout.encoding if sys.stdout.isatty() else "utf-8"
        sys.stdout.reconfigure(encoding=encoding, errors="backslashreplace")
    # Or Python would search all of torch and Numba for garbage as it exits, for half a second.
    atexit.register(gc.freeze)
    app = typer.Typer(
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )

    @app.callback(invoke_without_command=True)
    def feedline(
        version: bool = typer.Option(False, "--version", help="Print the version."),
    ) -> None:
        """Feed PyTorch training from one YAML file."""
        if version:
            print(importlib.import_module("feedline").__version__)
            raise typer.Exit

    try:
        # Only the command that was asked for is imported, so that `validate` starts quickly.
        for name in [each for each in sys.argv[1:2] if each in COMMANDS] or COMMANDS:
            command = importlib.import_module(f"feedline.cli.{name}").command
            app.command(name, cls=Command, epilog=COMMANDS[name])(command)
        app(prog_name="feedline")
    except ModuleNotFoundError as error:
        if (missing := str(error.name).partition(".")[0]) not in _HEAVY:
            raise
        print(
            f"error: this command needs {missing}, which is not installed. The light install is "
            "only for checking specs. For the rest, pip install feedline without --no-deps.",
            file=sys.stderr,
        )
        sys.exit(1)
    except FeedlineError as error:
        text = printable_lines(str(error))
        print(text if "error[" in text else f"error: {text}", file=sys.stderr)
        sys.exit(1)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
