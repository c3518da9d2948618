"""Time each CPU workload in turns with its baseline, and print the ratios beside the targets."""

import importlib
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import growth
from results import Report, parser_for, start
from timing import row

WORKLOADS = "tokens", "ragged", "rows", "tar", "images", "blend", "resume", "plan", "export"
ON_REQUEST = "video", "busy", "startup", "cached", "many_indexed", "cold_disk", "far_tokens"
ON_REQUEST += (
    "stream",
    "stream_start",
    "many_files",
    "many_ranks",
    "plan_lanes",
    "megatron_order",
    "balance",
    "where",
    "dataset",
    "chats",
    "cleaning",
)
EXPORT_TARGET = 0.85


def export(settings):
    import export_text

    export_text.WORDS_FOR_EACH_CORE = settings.steps(export_text.WORDS_FOR_EACH_CORE)
    rates = export_text.measure()
    found = {**rates, "ratio": rates["feedline"] / rates["baseline"], "ratios": []}
    return [row("export", "tokens/s", "the tokenizer alone", found, least=EXPORT_TARGET)]


def rows_of(name, settings, of_growth):
    if of_growth:
        return list(growth.CHECKS[name](settings))
    return list((export if name == "export" else importlib.import_module(name).measure)(settings))


def apart(*args):
    """Measure in a new process, so that no workload inherits another's heap or threads."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(rows_of, *args).result()


def main():
    parser = parser_for(__doc__)
    parser.add_argument(
        "names",
        nargs="*",
        metavar="NAME",
        help=f"only these, of {', '.join(WORKLOADS)}; or, only when named, {', '.join(ON_REQUEST)}",
    )
    parser.add_argument(
        "--growth",
        action="store_true",
        help=f"run the growth checks instead: {', '.join(growth.CHECKS)}. They take 9 GB of disk",
    )
    args = parser.parse_args()
    known = tuple(growth.CHECKS) if args.growth else WORKLOADS + ON_REQUEST
    if unknown := [name for name in args.names if name not in known]:
        parser.error(f"{unknown[0]} is not one of {', '.join(known)}")
    settings = start(parser, args)
    report = Report("growth" if args.growth else "cpu", settings, args.json)
    for name in args.names or (known if args.growth else WORKLOADS):
        report.run(name, partial(apart, name, settings, args.growth))
    report.end()


if __name__ == "__main__":
    main()
