"""A script that is stopped, or that shares its folder, loses nothing."""

import signal
import subprocess
import sys
import time
from pathlib import Path

import pandas as pd
import pytest

import mechtask as mt
from mechtask.cli.main import main
from tests.engine.cases import count_rows
from tests.tiny import tiny_folder

pytestmark = pytest.mark.slow
SCRIPT = Path(__file__).parents[2] / "experiments" / "repetition.py"
ROWS = 5 * 8 * 10


def options(out):
    size = ["--tasks", "sample-reviews", "--seeds", "8", "--examples", "10", "--device", "cpu"]
    return [*size, "--model", str(tiny_folder()), "--out", str(out)]


@pytest.fixture
def start():
    started = []

    def start(out):
        started.append(
            subprocess.Popen(
                [sys.executable, SCRIPT, *options(out)],
                stdout=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
                text=True,
                # A job started in the background would inherit an ignored Ctrl-C.
                preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
            )
        )
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.wait()


def stored(out):
    results = mt.load_results(out)
    frame = results.frame.join(results.logprobs)
    return frame.sort_values(["condition", "seed", "example"], ignore_index=True)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    out = tmp_path_factory.mktemp("unbroken")
    main(["run", "repetition", *options(out)])
    return stored(out)


@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGINT], ids=["kill -9", "Ctrl-C"])
def test_a_stopped_script_resumes(stop, start, unbroken, tmp_path, monkeypatch):
    process = start(tmp_path)
    while len(list(tmp_path.glob("scores/*.parquet"))) < 4:
        assert process.poll() is None, process.communicate()[1]
        time.sleep(0.005)
    process.send_signal(stop)
    errors = process.communicate()[1]
    assert process.returncode == (130 if stop == signal.SIGINT else -stop)
    assert "Traceback" not in errors
    with pytest.warns(UserWarning, match="incomplete"):
        finished = len(stored(tmp_path))
    assert 30 <= finished < ROWS
    counts = count_rows(monkeypatch)
    main(["run", "repetition", *options(tmp_path)])
    assert sum(counts) == ROWS - finished
    pd.testing.assert_frame_equal(stored(tmp_path), unbroken, atol=2e-5, rtol=0)


def test_two_scripts_on_one_folder(start, unbroken, tmp_path):
    for process in [start(tmp_path), start(tmp_path)]:
        errors = process.communicate()[1]
        assert process.returncode == 0, errors
    pd.testing.assert_frame_equal(stored(tmp_path), unbroken, atol=2e-5, rtol=0)
    assert len(pd.read_csv(tmp_path / "summary.csv")) == 5
