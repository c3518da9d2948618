"""Time other libraries on the same data and work, each at its best, in turns with Feedline.

They run in an environment of their own, which `make bench-peers` installs. SPDL's own decoder also
needs FFmpeg's shared libraries on the system.
"""

import json
import os
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import images
import tokens
from commands import command, written
from corpora import home, read_megatron
from peer_loops import PEERS
from peer_process import digest
from results import Report, parser_for, start
from timing import epochs, form, in_turns, rate, row

import feedline
from feedline.util.cpus import usable_cpus

HERE = Path(__file__).resolve().parent
PYTHON = HERE.parent / ".venv-peers/bin/python"
EXPORT = "megatron-reads-export"


@contextmanager
def peer_process(*job, **variables):
    """Give a function that returns the process's next answer, after asking for a turn or not."""
    line = [PYTHON, HERE / "peer_process.py", json.dumps(job)]
    env = {**os.environ, "ENABLE_PYGRAIN_PROMETHEUS_TELEMETRY": "false"}
    env |= {"HF_HUB_OFFLINE": "1", **variables}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(line, env=env, stderr=log, **pipes) as process,
    ):

        def answer(turn=False):
            if turn:
                print(file=process.stdin, flush=True)
            if not (said := process.stdout.readline()):
                log.seek(0)
                raise RuntimeError(f"the peer's process failed:\n{log.read()[-3000:]}")
            return json.loads(said)

        yield answer


def compare(name, settings):
    peer = PEERS[name]
    workload = peer.workload
    spec = workload.spec(settings.scale)
    seconds = settings.seconds(1.6 if workload is images else 0.8)
    with peer_process("take_turns", name, settings.scale, usable_cpus(), seconds) as answer:
        about = answer()
        with feedline.load(spec) as loader:
            batches = epochs(loader)
            forms = str(sorted(form(next(batches), varying=True).items())), about.pop("form")
            assert forms[0] == forms[1], f"Feedline gives {forms[0]}, but the peer {forms[1]}"
            ours = partial(rate, batches, workload.count, seconds)
            ours()
            found = in_turns(ours, partial(answer, turn=True), settings.pairs)
    against = f"{peer.package} {about['version']}, {about['setting'][peer.setting]} {peer.setting}"
    against += f", {about['padding']:.1%} padding" if "padding" in about else ""
    about |= {"workload": workload.__name__, "peer": peer.title, "differs": peer.differs}
    least = 5 if workload is tokens else None
    return [row(name, workload.UNIT, against, found, least=least, **about)]


def megatron_reads_export(report, settings):
    prefix = tokens.prefixes(settings.scale)[0]
    mapped, bounds = read_megatron(prefix, "uint16")
    documents = len(bounds) - 1
    expected = digest(mapped[bounds[at] : bounds[at + 1]] for at in range(documents))
    with tempfile.TemporaryDirectory(dir=home()) as name:
        spec = {"stages": {"corpus": {"type": "megatron", "path": str(prefix)}}}
        out = Path(name) / "out"
        options = "--to", out, "--format", "megatron", "--rows-per-file", documents
        command("export", written(spec, Path(name) / "spec.yaml"), *options)
        (index,) = out.glob("*.idx")
        with peer_process("read_export", str(index.with_suffix(""))) as answer:
            found = answer()
    assert found == [documents, documents, expected], f"Megatron-core reads other tokens: {found}"
    report.note(
        EXPORT,
        f"Megatron-core's IndexedDataset reads the same {documents:,} documents and "
        f"{len(mapped):,} tokens from a corpus that feedline export wrote",
    )
    return []


def main():
    parser, known = parser_for(__doc__, pairs=3), [*PEERS, EXPORT]
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"only these: {', '.join(known)}")
    args = parser.parse_args()
    if unknown := [name for name in args.names if name not in known]:
        parser.error(f"{unknown[0]} is not one of {', '.join(known)}")
    if not PYTHON.exists():
        sys.exit("the peers are not installed: run make bench-peers")
    settings = start(parser, args)
    report = Report("peers", settings, args.json)
    for name in args.names or known:
        job = partial(megatron_reads_export, report) if name == EXPORT else partial(compare, name)
        report.run(name, partial(job, settings))
    report.end()


if __name__ == "__main__":
    main()
