"""The options that the benchmark commands share, their table, and the file of results."""

import argparse
import json
import os
import platform
import re
import subprocess
import sys
import traceback
from contextlib import suppress
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path

from corpora import home
from timing import PAIRS, Settings

FORMAT, VERSION = "feedline-benchmarks", 1


def parser_for(description, pairs=PAIRS):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--json", type=Path, metavar="FILE", help="add the results to this file")
    parser.add_argument(
        "--scale", type=float, default=1.0, help="less data and shorter turns, for a trial"
    )
    parser.add_argument("--pairs", type=int, default=pairs, help="turns of each side")
    return parser


def start(parser, args):
    """Check the options before minutes are spent, and keep indexes beside the data."""
    if not args.scale > 0 or args.pairs < 1:
        parser.error("--scale and --pairs must be above 0")
    if args.json and args.json.exists():
        read(args.json)
    home().mkdir(parents=True, exist_ok=True)
    os.environ["FEEDLINE_CACHE"] = str(home() / "cache")
    return Settings(args.scale, args.pairs)


def read(path):
    with suppress(OSError, ValueError, TypeError, KeyError):
        found = json.loads(Path(path).read_text("utf-8"))
        if (found["format"], found["version"]) == (FORMAT, VERSION):
            return found
    sys.exit(f"{path} is not a file of benchmark results, version {VERSION}")


def machine():
    from feedline.util.cpus import usable_cpus

    processor = platform.processor() or platform.machine()
    with suppress(OSError, TypeError):
        processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[1]
    packages = "feedline", "torch", "numpy", "numba", "pillow", "pyarrow"
    return {
        "processor": processor,
        "cores": usable_cpus(),
        "memory_gb": round(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 1e9),
        "system": f"{platform.system()} {platform.machine()}",
        "versions": {"python": platform.python_version(), **{p: version(p) for p in packages}},
    }


def commit():
    with suppress(OSError, subprocess.CalledProcessError):
        line = ["git", "-C", str(Path(__file__).parent), "describe", "--always", "--dirty"]
        return subprocess.run(line, capture_output=True, text=True, check=True).stdout.strip()
    return None


def amount(value, unit):
    if unit == "s":
        size, name = next(
            (each for each in ((1, "s"), (1e-3, "ms")) if value >= each[0]), (1e-6, "us")
        )
        return f"{figure(value / size)} {name}"
    if unit == "bytes/s":
        return f"{figure(value / 1e9)} GB/s"
    size, letter = next((each for each in ((1e6, "M"), (1e4, "k")) if value >= each[0]), (1, ""))
    return f"{figure(value / (1e3 if letter == 'k' else size))}{letter} {unit}"


def figure(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def target(row):
    if row["least"] is not None:
        return f">= {row['least']:g}x"
    return "" if row["most"] is None else f"<= {row['most']:g}x"


def _line(*cells):
    return "{:<22} {:>18} {:>18} {:>8} {:>13} {:>9} {:<6} {}".format(*cells).rstrip()


class Report:
    """One section of the results. Rows are printed and saved as they come."""

    def __init__(self, section, settings, path, **hardware):
        self.section, self.path, self.failures = section, path, []
        self.about = {"machine": {**machine(), **hardware}, "scale": settings.scale}
        print("{processor}, {cores} cores, {memory_gb} GB".format(**self.about["machine"]))
        if settings.scale != 1 or settings.pairs < 3:
            print("This is a trial: the targets are for --scale 1 and at least three pairs.")
        print(_line("", "Feedline", "baseline", "ratio", "spread", "target", "", "against"))

    def run(self, name, measure):
        """Add the rows that `measure()` gives. If it fails, the other workloads still run."""
        self._save("notes", name, None)
        try:
            for row in measure():
                self.add(row)
        except Exception as error:
            traceback.print_exc()
            self.note(name, f"{name} FAILED: {(str(error) or repr(error)).splitlines()[-1]}")
            self.failures.append(name)

    def add(self, row):
        verdicts = {True: "met", False: "MISSED", None: ""}
        sides = (amount(row[side], row["unit"]) for side in ("feedline", "baseline"))
        ratios = row["ratios"]
        spread = f"{figure(min(ratios))} to {figure(max(ratios))}" if len(ratios) > 1 else ""
        verdict = figure(row["ratio"]) + "x", spread, target(row), verdicts[row["met"]]
        print(_line(row["name"], *sides, *verdict, row["against"]))
        for check in row["checks"]:
            print(f"{'  ' + check['text']:<93} {verdicts[check['met']]}")
        sys.stdout.flush()
        now = datetime.now(UTC).isoformat(timespec="seconds")
        self._save("rows", row["name"], {**row, "date": now, "commit": commit()})

    def note(self, name, text):
        """Add a result that is not a ratio."""
        print(text, flush=True)
        self._save("notes", name, text)

    def end(self):
        """Exit with 1 if a workload could not be measured. A missed target is only a result."""
        if self.failures:
            sys.exit(f"not measured: {', '.join(self.failures)}")

    def _save(self, kind, name, value):
        if not self.path:
            return
        empty = {"format": FORMAT, "version": VERSION, "sections": {}}
        saved = read(self.path) if self.path.exists() else empty
        section = saved["sections"].get(self.section, {})
        # Results from another machine or scale would pass for this one's.
        if any(section.get(key) != each for key, each in self.about.items()):
            section = saved["sections"][self.section] = {**self.about, "rows": {}, "notes": {}}
        section[kind][name] = value
        if value is None:
            del section[kind][name]
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self.path.write_text(json.dumps(saved, indent=1) + "\n", "utf-8")
