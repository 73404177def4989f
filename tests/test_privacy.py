"""Nothing that qsabench saves or renders holds a secret or a private path."""

import json
from pathlib import Path

import pytest
import typer

from qsabench import InputError, cli
from qsabench.base.privacy import public_path, public_text, scrub
from qsabench.cli.command_line import recorded_command
from qsabench.jobs.flags import Flags, make_job
from qsabench.report.formats import ReportFormat
from tests.commands import all_commands, call, make_project

SECRET, FOLDER = "madeup123", "private_runs"
URL = f"https://me:{SECRET}@example.com/{FOLDER}/data.bin?token={SECRET}"
LEAKY = """
import os, numpy as np, qsabench

@qsabench.benchmark(source=["a"])
def op(source, note="", header=""):
    def quote(x):
        variables = os.environ["HUB"], os.environ.get("K")
        raise OSError(f"{source} {note} {header.split()[-1]} {variables} {__file__}")

    def crash(x):
        print(source, note, os.environ["HUB"], flush=True)
        os._exit(3)

    named = qsabench.Candidate(np.sqrt, implementation=f"built in {__file__} with {note}")
    candidates = {"quote": quote, "crash": crash, "named": named}
    return qsabench.Case(inputs=(np.arange(64.0),), control=np.sqrt, candidates=candidates)
"""


@pytest.fixture
def private(tmp_path, monkeypatch):
    """A private folder beside the working one."""
    for name in ("work", f"{FOLDER}/lr=0.1, b {FOLDER}"):
        (tmp_path / name).mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "work")
    monkeypatch.setenv("HOME", str(tmp_path))
    return tmp_path / name


def is_public(text):
    return SECRET not in text and FOLDER not in text


@pytest.mark.parametrize(
    ("words", "params"), [pytest.param(*each, id=each[0][-1]) for each in all_commands()]
)
def test_no_flag_puts_a_secret_or_a_folder_in_the_recorded_command(private, monkeypatch, words, params):
    for value in (URL, f"{private}/x.py", f"../{FOLDER}/x.py", f"~/{FOLDER}/x.py"):
        typed = ["qsabench", *words, value]
        for flag in (each.opts[0] for each in params if not getattr(each, "is_flag", True)):
            text = f"key={value}" if flag == "--set" else value
            typed += [flag, text, f"{flag}={text}"]
        monkeypatch.setattr("sys.argv", typed)
        recorded = recorded_command(make_job("attention", Flags(params={"key": value})))
        assert is_public(" ".join(recorded)) and len(recorded) == len(typed)


def test_a_new_flag_s_value_is_not_recorded(monkeypatch):
    app = typer.Typer()
    app.callback()(lambda: None)

    @app.command()
    def upload(target: str, key: str = "", force: bool = False): ...

    monkeypatch.setattr(cli, "app", app)
    monkeypatch.setattr("sys.argv", f"qsabench upload --key {SECRET} --force bench.py --key={SECRET}".split())
    assert " ".join(recorded_command()) == "qsabench upload --key ... --force bench.py --key=..."


def test_no_saved_file_and_no_format_holds_what_was_planted(private, monkeypatch, capfd):
    make_project(Path.cwd())
    bench = private / "bench.py"
    bench.write_text(LEAKY)
    (private / "net.py").write_text(Path("net.py").read_text())
    (private / "patch.py").write_text("def patch(model): pass")
    monkeypatch.setenv("HUB", f"hub-{SECRET}")
    monkeypatch.setenv("MLX_HUB_KEY", SECRET)
    sets = ["--set", f"note={SECRET}", "--set", f"source={json.dumps([URL, str(private / 'x.npy')])}"]
    quick, header = ["--blocks", 2, "--warmup", 0, "--repeats", 1], ["--set", f"header=Bearer b{SECRET}"]
    model = [f"{private}/net.py:build", "--patch", private / "patch.py"]
    sides = ["--setup", f"TOKEN={SECRET} true {private}", "--base-env", f"K=k{SECRET}"]
    commands = {
        "run.json": ["run", bench, *sets, *header, *quick],
        "merge.json": ["merge", private / "run.json"],
        "compare.json": ["compare", private / "run.json", private / "merge.json"],
        "gate.json": ["gate", bench, *sets, *header, *sides, "--variant", "quote"],
        "model.json": ["model", *model, *quick],
        "profile.json": ["profile", *model, "--budget", 0.01],
        "golden.jsonl": ["golden", "record", bench, *sets, *header, "--variant", "named"],
    }
    for name, arguments in commands.items():
        call(*arguments, "--out", private / name if name.endswith(".json") else name)
    for name in list(commands)[:-1]:
        assert is_public((private / name).read_text()), name
        for output in ReportFormat:
            call("report", private / name, "--format", output)
    assert is_public(Path("golden.jsonl").read_text())
    shown = capfd.readouterr().out
    assert is_public(shown) and "OSError" in shown and "$HUB" in shown

    # What is not recorded still tells runs apart, and a check asks for it.
    again = ["run", bench, *sets, *quick, "--out", private / "run.json", "--resume"]
    call(*again, *header)
    with pytest.raises(InputError, match=r"this changed: params\.header"):
        call(*again, "--set", "header=Bearer other")
    with pytest.raises(InputError, match="--set note=VALUE"):
        call("golden", "check", "golden.jsonl", "--target", bench)
    assert not call("golden", "check", "golden.jsonl", "--target", bench, *sets, *header)


def test_settings_that_the_benchmark_names_are_recorded(private):
    Path("bench.py").write_text('MODES = ("fast", "exact")')
    params = {"mode": "fast", "dtype": "float16", "rows": [1, 2], "data": f"{Path.cwd()}/bench.py"}
    assert make_job("bench.py", Flags(params=params)).public_params() == params | {"data": "bench.py"}


def test_a_built_in_suite_records_names_and_nothing_else():
    names = {"model": "mlx-community/Qwen2.5-0.5B-4bit", "dtype": "float16", "revision": "v1.2"}
    public = make_job("model", Flags(params=names | {"new": SECRET})).public_params()
    assert public.items() > names.items() and is_public(str(public))


@pytest.mark.parametrize(
    ("text", "public"),
    [
        ("No such file: '/srv/my runs/a=1/x.npy'.", "No such file: '.../x.npy'."),
        ("cc -I/opt/me/include /home/me/k.cpp:12: error", "cc -I.../include .../k.cpp:12: error"),
        ("[/a/lr=0.1/b.py,~/c/d.py] ../e/f.py in /Users/me", "[.../b.py,.../d.py] .../f.py in .../~"),
        ("(https://u:p/w@host:8080/t0ken/a.whl?sig=1#x).", "(https://host:8080/.../a.whl)."),
        ("s3://u:p?w@host/x file:///srv/me/a.npy", "s3://... file:///.../a.npy"),
        ("3 GB/s, 1 / 2, </b>, a/b/c, op/*[n=1] ./data/x", "3 GB/s, 1 / 2, </b>, a/b/c, op/*[n=1] ./data/x"),
    ],
)
def test_a_text_keeps_only_the_public_parts_of_paths_and_urls(text, public):
    assert public_text(text) == public == public_text(public)


def test_a_path_in_the_project_is_kept_unless_the_project_is_above_home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path = f"{tmp_path}/me/a.py"
    assert (public_path(path), public_text(path)) == ("me/a.py", "./me/a.py")
    monkeypatch.setenv("HOME", str(tmp_path / "me"))
    assert public_path(path) == "a.py"


def test_a_variable_s_value_stays_in_a_message_only_if_it_is_plain_words():
    variables = {"DTYPE": "bfloat16", "JOB": "max-autotune", "DB_PASSWORD": "swordfish", "X": "hf_aBcDeFg"}
    assert scrub(" ".join(variables.values()), (), variables) == "bfloat16 max-autotune $DB_PASSWORD $X"
