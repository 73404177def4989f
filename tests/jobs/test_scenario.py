"""Scenario files as people have them: a job, or a clear error."""

import codecs
import json
import tracemalloc
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import qsabench
from qsabench import InputError
from qsabench.jobs.flags import Flags, make_job, parse_value
from qsabench.jobs.scenario import Scenario, builtin_scenarios, read_scenario
from qsabench.result.settings import Settings
from qsabench.worker.grid import TooManyCases, points_of
from tests.jobs.helpers import QUICK, STEPS, run

STORED = Path(__file__).with_name("stored") / "scenario-1.toml"
TEXT = STORED.read_text(encoding="utf-8")


def job_of(path, data, **flags):
    path.write_bytes(data.encode() if isinstance(data, str) else data)
    return make_job(str(path), Flags(**flags))


def test_the_stored_format_is_read():
    job = make_job(str(STORED), Flags())
    assert (job.suite, job.description, job.variants) == ("attention", "RMSNorm à la carte", ["qkv"])
    assert job.capture == str(STORED.parent / "données" / "first block.safetensors")
    assert (job.params, job.tensor_names) == ({"dtype": "float32", "tokens": [64, 128]}, {"q": "attn.query"})
    assert job.tolerance == {"max_abs": 0.01, "relative_rmse": 1e-4, "equal_fraction": 0.5}
    assert (job.settings.blocks, job.settings.budget, job.settings.sustain) == (16, 2.0, 0.25)


def test_flags_override_the_scenario():
    flags = Flags(capture="sample", variants=["v"], params={"tokens": 8}, measure={"seed": 1})
    job = make_job(str(STORED), flags)
    assert (job.capture, job.variants, job.params) == ("sample", ["v"], {"dtype": "float32", "tokens": 8})
    assert (job.settings.seed, job.settings.blocks) == (1, 16)


@pytest.mark.parametrize("name", builtin_scenarios())
def test_every_built_in_scenario_is_read(name):
    assert make_job(name, Flags()).description


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize(
    ("mark", "encoding"),
    [
        (b"", "utf-8"),
        (codecs.BOM_UTF8, "utf-8"),
        (codecs.BOM_UTF16_LE, "utf-16-le"),
        (codecs.BOM_UTF16_BE, "utf-16-be"),
        (b"", "utf-16-le"),
    ],
)
def test_encodings_and_line_ends_make_no_difference(tmp_path, mark, encoding, newline):
    (tmp_path / "s.toml").write_bytes(mark + TEXT.replace("\n", newline).encode(encoding))
    assert read_scenario(tmp_path / "s.toml") == read_scenario(STORED)


def test_a_scenario_from_powershell_in_a_folder_with_accents(cli):
    cli.write("mes données/banc d'essai.py", STEPS)
    text = 'suite = "banc d\'essai.py"\r\n[params]\r\nn = [1, 3]\r\n[tolerance]\r\nexact = true\r\n'
    (cli.folder / "mes données" / "été 1.toml").write_text(text, encoding="utf-16", newline="")
    result = cli.json("run", "mes données/été 1.toml", *QUICK, "--out", "mes résultats/é.json")
    assert [(trial["params"]["n"], trial["status"]) for trial in result["trials"]] == [(1, "ok"), (3, "ok")]
    assert json.loads((cli.folder / "mes résultats" / "é.json").read_bytes()) == result


SUITE = 'suite = "attention"\n'


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ('suit = "attention"', "unknown key 'suit'. Did you mean 'suite'?"),
        ('suite = "atention"', "Did you mean 'attention'?"),
        (SUITE + "[meassure]", "Did you mean 'measure'?"),
        (SUITE + "[measure]\nbudgt = 1", "Did you mean 'budget'?"),
        (SUITE + "[tolerance]\nmaxabs = 1", "Did you mean 'max_abs'?"),
        (SUITE + "budget = 1", "Put it under [measure]"),
        (SUITE + '[measure]\nblocks = "3"', "measure.blocks should be a valid integer"),
        (SUITE + "[measure]\nbudget = nan", "measure.budget should be a finite number"),
        (SUITE + "[tolerance]\nmax_abs = -1", "max_abs should be a number of at least 0"),
        (SUITE + "[tolerance]\nmax_abs = " + "9" * 400, "too large"),
        (SUITE + SUITE, "line 2"),
        ('suite =\u00a0"attention"', "suite =\\xa0"),
        ("# nothing", "suite is missing"),
        ("", "is empty"),
        ("version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (TEXT.encode("cp1252"), "save it as UTF-8"),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_a_fault_is_named_with_its_file(tmp_path, data, message):
    with pytest.raises(InputError, match=r"s\.toml") as caught:
        job_of(tmp_path / "s.toml", data)
    assert message in str(caught.value)


@pytest.mark.parametrize(("suite", "message"), [("gone.py", "no such file"), ("a\\u0000.py", "NUL")])
def test_a_suite_that_cannot_be_opened(tmp_path, suite, message):
    with pytest.raises(InputError, match=message):
        job_of(tmp_path / "s.toml", f'suite = "{suite}"')


def test_an_unknown_parameter_suggests_the_nearest(here):
    here.write(
        "bench.py",
        """
        import qsabench

        @qsabench.benchmark(rows=[1])
        def b(rows):
            return qsabench.Case(control=abs)
        """,
    )
    here.write("s.toml", 'suite = "bench.py"\n[params]\nrow = 2')
    with pytest.raises(InputError, match=r"unknown key 'row'\. Did you mean 'rows'"):
        run("s.toml")


@pytest.mark.parametrize(
    ("text", "limit"),
    [
        ("#" * 2**21, "1 MiB"),
        ("a = " + "[" * 100_000, "16 levels"),
        ("a = " + "[" * 17 + "]" * 17, "16 levels"),
        ("a" + ".a" * 100_000 + " = 1", "16 levels"),
        ("[a" + ' . "a"' * 100_000 + "]", "16 levels"),
    ],
    ids=["size", "deep", "just past", "dotted key", "dotted table"],
)
def test_limits_are_refused_in_little_memory(tmp_path, text, limit):
    (tmp_path / "s.toml").write_text(text)
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match=limit):
            read_scenario(tmp_path / "s.toml")
        assert tracemalloc.get_traced_memory()[1] < 2**23
    finally:
        tracemalloc.stop()


def test_a_grid_past_the_limit_is_never_built(here):
    here.write(
        "bench.py",
        "import qsabench\nb = qsabench.benchmark(m=range(10**6), n=range(10**6))(lambda m, n: None)",
    )
    with pytest.raises(InputError, match="limit of 100,000 trials"):
        run()
    small = qsabench.benchmark(m=[0, 1], n=[0, 1], k=[0])(lambda m, n, k: None)
    with pytest.raises(TooManyCases):
        points_of(small, "cpu", {key: list(range(1000)) for key in "mnk"})
    points, _ = points_of(small, "cpu", {"m": [1, 5], "n": 1})
    assert [tuple(point.params.values()) for point in points] == [(1, 1, 0), (5, 1, 0)]


@pytest.mark.parametrize(
    ("measure", "budget", "timeout"),
    [
        ({}, 3, 300),
        ({"timeout": 5.0}, 2, 5),
        ({"budget": 400.0}, 400, 1000),
        ({"budget": 4.0, "timeout": 5.0}, 4, 5),
        ({"sustain": 10.0}, 3, 800),
        ({"sustain": 1.0, "blocks": 100}, 3, 1000),
    ],
)
def test_defaults_make_room_for_the_sampling(measure, budget, timeout):
    found = make_job("attention", Flags(measure=measure)).settings
    assert (found.budget, found.timeout) == pytest.approx((budget, timeout))


@pytest.mark.parametrize("measure", [{"sustain": 1.0, "timeout": 20.0}, {"sustain": 1e300}])
def test_slots_that_cannot_fit_are_refused(measure):
    with pytest.raises(InputError, match="Raise --timeout, or lower --sustain"):
        make_job("attention", Flags(measure=measure))


@pytest.mark.parametrize(
    ("text", "value"),
    [("8", 8), ("[1, 2]", [1, 2]), ("true", True), ("float32", "float32"), ("1\nb = 2", "1\nb = 2")],
)
def test_a_set_value_is_toml_or_else_text(text, value):
    assert parse_value(text) == value


KEYS = st.sampled_from([*Scenario.model_fields, *Settings.model_fields, "max_abs", "exact", "other"])
SCALARS = st.one_of(
    st.integers().map(str),
    st.floats().map(repr),
    st.text().map(json.dumps),
    st.text().map(lambda name: json.dumps(name + ".py")),
    st.sampled_from(["true", "1979-05-27", "07:32:00", '"cold"', '"attention"', "9" * 400]),
)
VALUES = st.recursive(
    SCALARS,
    lambda inner: (
        st.lists(inner, max_size=3).map(lambda items: f"[{', '.join(items)}]")
        | st.dictionaries(KEYS, inner, max_size=2).map(
            lambda table: "{" + ", ".join(f"{key} = {value}" for key, value in table.items()) + "}"
        )
    ),
    max_leaves=4,
)


@st.composite
def with_one_value_changed(draw):
    lines = TEXT.splitlines()
    place = draw(st.sampled_from([number for number, line in enumerate(lines) if " = " in line]))
    key = draw(st.just(lines[place].partition(" = ")[0]) | KEYS)
    lines[place] = f"{key} = {draw(VALUES)}"
    return "\n".join(lines)


@st.composite
def with_bytes_changed(draw):
    data = TEXT.encode(draw(st.sampled_from(["utf-8", "utf-16"])))
    start = draw(st.integers(0, len(data)))
    return data[:start] + draw(st.binary(max_size=4)) + data[start + draw(st.integers(0, len(data))) :]


@settings(max_examples=500)
@given(with_one_value_changed() | with_bytes_changed() | st.binary())
def test_any_file_gives_a_job_or_a_clear_error(tmp_path_factory, data):
    path = tmp_path_factory.getbasetemp() / "any.toml"
    try:
        job = job_of(path, data)
    except InputError as error:
        assert any(named in str(error) for named in ("any.toml", ".py", "--sustain"))
    else:
        # It must reach the worker, and be saved in the result.
        assert type(job).model_validate_json(job.model_dump_json()).settings == job.settings
        assert job.selection().target == "any.toml"


@pytest.mark.parametrize(
    ("first_line", "encoding"), [("# coding: latin-1", "latin-1"), ("", "utf-8-sig"), ("", "utf-16")]
)
def test_a_benchmark_file_in_any_encoding_that_python_or_powershell_writes(cli, first_line, encoding):
    text = "import qsabench\nf = qsabench.benchmark('été')(lambda: qsabench.Case(control=abs))\n"
    (cli.folder / "bench.py").write_text(f"{first_line}\n{text}", encoding=encoding)
    assert cli("list", "bench.py").stdout == "été/self\n"
