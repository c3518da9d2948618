"""How each command's --help looks."""

from __future__ import annotations

from typing import Any

from typer.core import TyperArgument, TyperCommand

_EXAMPLES = {
    "init": "demo",
    "run": "demo/pipeline.yaml stages.batches.size=8 --steps 20",
    "validate": "configs --key data --all-choices",
    "plan": "demo/pipeline.yaml --world-size 8 --html plan.html",
    "peek": "demo/pipeline.yaml --step 10 --rank 3 --world-size 8",
    "find": "demo/pipeline.yaml --source prose --row 7",
    "graph": "demo/pipeline.yaml --format mermaid",
    "index": "demo/pipeline.yaml",
    "cache": "prune --all --dry-run",
    "export": "demo/pipeline.yaml --output prose --format parquet --to out",
    "import": "megatron --to spec.yaml -- --data-path demo/data/code \\\n"
    "    --seq-length 128 --micro-batch-size 4 --global-batch-size 8 \\\n"
    "    --train-iters 100 --eval-iters 0 --split 100,0,0",
    "stages": "pack",
    "schema": "> feedline.schema.json",
}


class Command(TyperCommand):
    """Shows arguments by their names alone, without Python's types, and ends with an example."""

    def get_short_help_str(self, limit: int = 45) -> str:
        return " ".join((self.help or "").partition("\n\n")[0].split())

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        arguments = [each for each in self.params if isinstance(each, TyperArgument)]
        return ["[OPTIONS]", *(str(each.metavar or each.name) for each in arguments)]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        sections: dict[str, list[tuple[str, str]]] = {"Arguments": [], "Options": []}
        for each in self.get_params(ctx):
            if isinstance(each, TyperArgument):
                sections["Arguments"].append((str(each.metavar or each.name), each.help or ""))
            elif record := each.get_help_record(ctx):
                sections["Options"].append(record)
        for title, rows in sections.items():
            if rows:
                with formatter.section(title):
                    formatter.write_dl(rows)

    def format_epilog(self, ctx: Any, formatter: Any) -> None:
        if example := _EXAMPLES.get(str(self.name)):
            formatter.write(f"\nExample:\n  feedline {self.name} {example}\n")
