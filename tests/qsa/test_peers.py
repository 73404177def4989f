"""The benchmark against vLLM, SGLang and FlashInfer, as far as it goes without a GPU or the peers."""

import sys
import zipfile
from pathlib import Path
from unittest import mock

import pytest

from tests.conftest import ON_GPU, ROOT

sources = pytest.importorskip("benchmarks._qsa_peers_sources")

MODULES = (
    sources.VLLM_ATTENTION,
    sources.VLLM_INDEXER,
    sources.SGLANG_ATTENTION,
    sources.FLASHINFER_ATTENTION,
)
HEADER = "launcher();\nnamespace fast_topk_detail {\nkernel();\n}  // namespace fast_topk_detail\nhost();\n"


def test_the_sources_are_fetched_once(tmp_path, monkeypatch):
    compiled = []

    def run(command, check):
        if command[0] == "nvcc":
            compiled.append(command[-1].read_text(encoding="utf-8"))
            command[-2].touch()
            return
        for engine in sources.VERSIONS:
            with zipfile.ZipFile(Path(command[command.index("--dest") + 1], f"{engine}-1.whl"), "w") as wheel:
                for name in (*MODULES, sources._TOP_K_HEADER, f"{engine}/other.py"):
                    wheel.writestr(name, HEADER)

    monkeypatch.setattr(sources.subprocess, "run", run)
    monkeypatch.setattr(sources, "_build_flashinfer", lambda scratch, library: library.touch())
    for _ in range(2):
        sources.fetch(tmp_path)
    (unit,) = compiled
    assert "namespace fast_topk_detail {\nkernel();\n}" in unit
    assert "launcher()" not in unit and "host()" not in unit
    assert {str(path.relative_to(tmp_path)) for path in tmp_path.rglob("*.py")} == set(MODULES)


def test_a_file_is_loaded_without_its_engine(tmp_path):
    text = "import engine.settings as settings\nfrom engine.a.b import one\nsix = settings.FIVE + one\n"
    (tmp_path / "kernels.py").write_text(text, encoding="utf-8")
    with mock.patch.dict(sys.modules):
        module = sources.load(
            tmp_path, "kernels.py", {"engine.settings": {"FIVE": 5}, "engine.a.b": {"one": 1}}
        )
    assert module.six == 6


@pytest.mark.skipif(ON_GPU, reason="with a GPU it would fetch the peers")
def test_every_case_is_skipped_without_a_gpu(cli):
    trials = cli.json("run", ROOT / "benchmarks/qsa_peers.py", "--set", "peers=peers")["trials"]
    assert [trial["status"] for trial in trials] == ["skipped"] * 18
    assert not (cli.folder / "peers").exists()
