import json
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from hydra import compose, initialize_config_dir
from omegaconf import OmegaConf

import feedline
from feedline.spec import is_fragment
from feedline.spec.read import read

TREE = {
    "train": """\
        defaults:
          - common
          - data: web
          - runner: local
          - runner@vars.spare: big
          - optional tuning: ${data}
          - optional extra: absent
          - _self_
          - override hydra/job_logging: disabled
        stages:
          batches: {type: batch, input: source, size: "${vars.size}"}
        hydra: {run: {dir: out}}
        """,
    "common": "seed: 1\nvars: {size: 8}\nstages: {batches: {size: 1, drop_last: true}}",
    "data/web": "# @package _global_\ndefaults: [{/format@stages.source: text}]\noutput: batches",
    "data/code": "# @package stages.source\ndefaults: [_self_, shuffled]\ntype: jsonl\npath: code",
    "data/shuffled": "# @package stages.source\nshuffle: true\npath: shuffled",
    "format/text": "type: text\npath: web",
    "format/csv": "type: csv\npath: ???",
    "runner/local": "workers: 0",
    "runner/big": "workers: 16\nprefetch: 4",
    "tuning/code": "# @package _global_\nvars: {size: 2}",
    "patch/fast": "# @package _global_\ndefaults: [{override /runner: big}]\nseed: 5",
    "patch/over": """\
        # @package _global_
        defaults: [{/runner@vars.both: [big, local]}]
        seed: ???
        output: {a: 1}
        """,
    "experiment/small": """\
        # @package _global_
        defaults: [/train, _self_, {override /data: code}]
        seed: 7
        """,
    "experiment/smaller": "defaults: [small, _self_]\nvars: {size: 1}",
    "experiment/deep/train": "defaults: [../../train, _self_]\nseed: 9",
}


@pytest.fixture
def configs(write, tmp_path):
    for name, text in TREE.items():
        write(text, f"configs/{name}.yaml")
    return tmp_path / "configs"


@pytest.mark.parametrize(
    ("name", "overrides"),
    [
        ("train", []),
        ("train", ["data=code", "vars.size=3"]),
        ("train", ["runner=[big,local]"]),
        ("train", ["~runner", "runner@vars.spare=local"]),
        ("train", ["runner={workers: 3}", "hydra.run.dir=x"]),
        ("train", ["format@stages.source=csv", "stages.source.path=x"]),
        ("train", ["+patch=fast"]),
        ("train", ["+patch=over"]),
        ("common", ["+runner=big"]),
        ("experiment/small", []),
        ("experiment/small", ["data=web"]),
    ],
)
def test_composition_agrees_with_hydra(configs, name, overrides):
    document = read(configs / f"{name}.yaml", overrides)
    with initialize_config_dir(str(configs), version_base="1.3"):
        expected = OmegaConf.to_container(compose(name, overrides), resolve=True)
    assert document.diagnostics == ()
    assert json.dumps(document.data) == json.dumps(expected)


def test_experiments_find_the_top_of_their_tree(configs):
    smaller = read("configs/experiment/smaller.yaml")
    assert smaller.data == read("configs/experiment/small.yaml", ["vars.size=1"]).data
    assert smaller.folder == configs / "experiment"
    deep = read("configs/experiment/deep/train.yaml", ["data=code"])
    assert deep.data == read("configs/train.yaml", ["data=code", "seed=9"]).data


def test_values_are_located_through_defaults(configs):
    document = read("configs/train.yaml", ["data=code"])
    assert (
        str(document.locate(("stages", "source", "path"), False))
        == "configs/data/shuffled.yaml:3:7"
    )
    assert (
        str(document.locate(("stages", "batches", "size"), False))
        == "configs/tuning/code.yaml:2:14"
    )
    assert not document.overridden(("stages", "source", "path"))


def test_choices_mean_what_was_typed(write):
    for option in ("no", "1.10"):
        write(f"name: '{option}'", f"lang/{option}.yml")
    spec = write("defaults: [{lang: no}, {lang@b: 1.10}]")
    assert read(spec).data == {"lang": {"name": "no"}, "b": {"name": "1.10"}}
    assert read(spec, ["lang=1.10", "lang@b=null"]).data == {"lang": {"name": "1.10"}}


def test_a_folder_called_output_does_not_capture_the_override(write):
    write("a: 1", "output/config.yaml")
    assert read(write("output: train"), ["output=valid"]).data == {"output": "valid"}


@pytest.mark.parametrize(
    ("defaults", "overrides", "code", "where", "hint"),
    [
        ("- data: wbe", [], "missing-config", "configs/x.yaml:2:9", 'did you mean "web"'),
        ("- dta: web", [], "missing-config", "configs/x.yaml:2:8", 'did you mean "data"'),
        ("- comon", [], "missing-config", "configs/x.yaml:2:3", 'did you mean "common"'),
        ("- data: web", ["data=cod"], "missing-config", 'override "data=cod"', '"code"'),
        ("- data: ???", [], "missing-choice", "configs/x.yaml:2:9", "data=OPTION"),
        ("- common", ["data=web"], "unused-group", 'override "data=web"', "+data="),
        ("- common", ["~data"], "unused-group", 'override "~data"', "defaults"),
        ("- override data: web", [], "unused-group", "configs/x.yaml:2:18", "first"),
        ("- x", [], "defaults-cycle", "configs/x.yaml:2:3", "remove"),
        ("- data: web", ["+data=code"], "bad-defaults", 'override "+data=code"', "once"),
        ("- {a: b, c: d}", [], "bad-defaults", "configs/x.yaml:2:3", "_self_"),
        ("- overide data: web", [], "bad-defaults", "configs/x.yaml:2:3", "override data"),
        ("- data: {a: b}", [], "bad-defaults", "configs/x.yaml:2:9", "data: web"),
        ("- runner@a: big", ["runner=local"], "unused-group", 'override "runner=local"', "@a?"),
        ("  data: web", [], "bad-defaults", "configs/x.yaml:2:3", "_self_"),
    ],
)
@pytest.mark.usefixtures("full_stack")
def test_faults_in_defaults_are_located(
    configs, write, faults, defaults, overrides, code, where, hint
):
    [found] = faults(write(f"defaults:\n{defaults}\nseed: 1", "configs/x.yaml"), overrides)
    assert (found.code, str(found.location)) == (code, where)
    assert hint in found.help


def test_every_missing_config_is_reported_at_once(configs, write, faults):
    write("a: [", "configs/runner/broken.yaml")
    spec = write("defaults: [comon, {data: wbe}, {runner: broken}]", "configs/x.yaml")
    codes = sorted(found.code for found in faults(spec, ["seed"]))
    assert codes == ["bad-override", "missing-config", "missing-config", "yaml-syntax"]


def test_files_that_multiply_are_refused(write, faults):
    for n in range(30):
        write(f"defaults: [f{n + 1}, f{n + 1}]", f"f{n}.yaml")
    write("a: 1", "f30.yaml")
    assert [found.code for found in faults("f0.yaml")] == ["too-large"]


def test_threads_read_at_the_same_time(configs):
    def one(n):
        overrides = [f"data={['web', 'code'][n % 2]}", f"+vars.n=[{n},'${{oc.select:seed,{n}}}']"]
        return read(configs / "train.yaml", overrides).data

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(one, range(32))) == [one(n) for n in range(32)]


def test_whole_specs_are_told_from_other_yaml(configs, write, tmp_path):
    write("stages: [build]\njob: {script: make}", "ci.yaml")
    write("stages: {a: {cmd: make}}", "dvc.yaml")
    write("defaults: {run: {shell: bash}}\njobs: {}", "workflow.yaml")
    write("a: {{ template }}", "chart.yaml")
    write("", "empty.yaml")
    write("stage: prod", "deploy.yaml")
    write("stages: {a: {type: batch, input: source}}", "wired_to_nothing.yaml")
    write("stages: {a: {type: text, path: '???'}}", "unfilled.yaml")
    whole = {
        write("stages: {a: {type: batch, input: typo}}", "plain.yaml"),
        write("stagse: {a: {type: text}}", "misspelt.yaml"),
        write("stages:\n\ta: {type: text}", "broken.yaml"),
        write("defaults: [gone]", "lost.yaml"),
        write("stages: {a: {type: text}}", "base.yaml"),
        write("defaults: [base, wired_to_nothing, unfilled]", "child.yaml"),
        write("stages:", "unfinished.yaml"),
        *(f"configs/{name}.yaml" for name in TREE if name.startswith(("train", "experiment"))),
    }
    files = {path.relative_to(tmp_path).as_posix() for path in tmp_path.rglob("*.yaml")}
    assert {file for file in files if not is_fragment(file)} == whole


APP = """\
import json, multiprocessing, os, sys
from feedline.spec.read import read

def child(config, queue):
    queue.put(str(read(config).folder))

def state():
    from hydra import version
    from hydra.core.config_store import ConfigStore
    from hydra.core.global_hydra import GlobalHydra
    from hydra.core.hydra_config import HydraConfig
    from hydra.core.singleton import Singleton
    from omegaconf.basecontainer import BaseContainer
    return (
        os.getcwd(), version.getbase(), GlobalHydra.instance().hydra,
        repr(HydraConfig.instance().cfg), repr(ConfigStore.instance().repo),
        dict(BaseContainer._resolvers), set(Singleton._instances),
    )

def main(cfg):
    before = state(), repr(cfg)
    own, other = read(cfg.data, ["+vars.n=[1]"]), read("configs/train.yaml", ["data=code"])
    assert (state(), repr(cfg)) == before
    assert own.data["vars"]["draw"] == cfg.data.vars.draw
    context = multiprocessing.get_context("spawn")
    queue = context.SimpleQueue()
    process = context.Process(target=child, args=({"seed": 1}, queue))
    process.start()
    process.join()
    assert process.exitcode == 0
    folders = [str(own.folder), str(own.launch), str(other.launch), queue.get()]
    print(json.dumps([own.data["seed"], own.data["root"], os.getcwd(), folders]))

if __name__ == "__main__":
    import hydra, random
    from omegaconf import OmegaConf
    before = state()
    read("configs/train.yaml")
    assert state() == before
    OmegaConf.register_new_resolver("draw", random.random, use_cache=True)
    hydra.main(".", "app", version_base="1.3")(main)()
"""


@pytest.mark.parametrize(
    ("arguments", "seeds"), [(["n=3"], [3]), (["--multirun", "n=4,5"], [4, 5])]
)
def test_a_users_hydra_program_is_left_as_it_was(configs, write, tmp_path, arguments, seeds):
    write(
        "n: 0\ndata: {seed: '${n}', root: '${hydra:runtime.output_dir}', vars: {draw: '${draw:}'}}",
        "app.yaml",
    )
    command = [sys.executable, write(APP, "app.py"), *arguments, "hydra.job.chdir=true"]
    output = subprocess.check_output(command, text=True)
    jobs = [json.loads(line) for line in output.splitlines() if "[HYDRA]" not in line]
    assert [job[0] for job in jobs] == seeds
    for _, root, cwd, folders in jobs:
        assert root == cwd != str(tmp_path)
        assert folders == [str(tmp_path)] * 4


def test_a_program_started_in_an_old_output_folder_stays_there(write, tmp_path, monkeypatch):
    run = {"job": {"chdir": True}, "runtime": {"cwd": "/elsewhere", "output_dir": str(tmp_path)}}
    write(json.dumps({"hydra": run}), ".hydra/hydra.yaml")
    monkeypatch.setenv("PWD", str(tmp_path))
    assert read({"seed": 1}).launch == tmp_path


def test_only_the_adapter_imports_hydra_and_omegaconf():
    package = Path(feedline.__file__).parent
    importers = {
        file.relative_to(package).parent.as_posix()
        for file in package.rglob("*.py")
        if re.search(r"(?m)^\s*(from|import) (hydra|omegaconf)\b", file.read_text())
    }
    assert importers == {"spec/adapter"}


def test_containers_inside_a_dict_keep_omegaconfs_meaning(monkeypatch):
    monkeypatch.setenv("NOTE", "${seed}")
    config = OmegaConf.create(
        {"size": 4, "own": {"n": "${size}", "texts": ["\\${seed}", "${oc.env:NOTE}", "???"]}}
    )
    spec = {"seed": 1, "vars": {"own": config.own, "seed": "${seed}"}, "stages": {}}
    assert [each.code for each in read(spec).diagnostics] == ["missing-value"]
    found = read(spec, ["vars.own.texts.2=given"])
    assert not found.diagnostics
    own = {"n": 4, "texts": ["${seed}", "${seed}", "given"]}
    assert found.data["vars"] == {"own": own, "seed": 1}


@pytest.mark.parametrize(
    ("text", "code", "words"),
    [
        ("weights: {no: 1}", "bad-key", "the boolean False as a key"),
        ("a:\n  b: ${nowhere}", "bad-interpolation", 'cannot resolve "a.b"'),
        ("a: ['${b}']\nb: ???", "bad-interpolation", 'cannot resolve "a[0]"'),
    ],
)
def test_a_fault_of_a_container_inside_a_dict_is_a_finding(text, code, words):
    [found] = feedline.validate({"vars": OmegaConf.create(text), "stages": {}})
    assert found.code == code
    assert words in found.message
