import io
import os
import stat
import subprocess
import sys

import pytest

import jaxcal as jc
from jaxcal.runtime.progress import clock, progress_bar
from jaxcal.storage import drafts
from tests.base_fit import DESIGN, Y

FIT = jc.fit_linear(DESIGN, Y)
KILLED = """
import os, runpy, signal, sys
with runpy.run_path(sys.argv[1])["replacing"](sys.argv[2]) as file:
    os.kill(os.getpid(), signal.SIGKILL)
"""


def test_the_draft_of_a_killed_writer_goes_at_the_next_write(tmp_path):
    path = tmp_path / "fit.jaxcal"
    subprocess.run([sys.executable, "-c", KILLED, drafts.__file__, path])
    assert len(list(tmp_path.iterdir())) == 1 and not path.exists()
    FIT.save(path)
    assert list(tmp_path.iterdir()) == [path]


def test_an_old_draft_of_another_file_goes_too(tmp_path):
    old = tmp_path / ".0123.jaxcal-draft"
    old.touch()
    os.utime(old, (0, 0))
    FIT.save(tmp_path / "fit.jaxcal")
    assert not old.exists()


def test_a_writer_at_work_is_left_alone(tmp_path):
    path = tmp_path / "fit.jaxcal"
    with drafts.replacing(path) as file:
        file.write(b"the slower one")
        FIT.save(path)
    assert path.read_bytes() == b"the slower one" and list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("mode", [0o600, 0o664, 0o400])
def test_a_file_keeps_its_mode_and_its_draft_is_no_more_open(tmp_path, mode):
    path = tmp_path / "fit.jaxcal"
    path.touch()
    path.chmod(mode)
    with drafts.replacing(path) as file:
        assert stat.S_IMODE(os.fstat(file.fileno()).st_mode) == 0o600
    FIT.save(path)
    assert stat.S_IMODE(path.stat().st_mode) == mode


def test_a_new_file_gets_the_usual_mode(tmp_path):
    FIT.save(tmp_path / "fit.jaxcal")
    (tmp_path / "other").touch()
    assert (tmp_path / "fit.jaxcal").stat().st_mode == (tmp_path / "other").stat().st_mode


def test_what_is_not_a_file_is_not_replaced(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(OSError, match="not an ordinary file"):
        FIT.save(tmp_path / "pipe")


class Terminal(io.StringIO):
    def isatty(self):
        return True


def shown(monkeypatch, stream, progress=True):
    monkeypatch.setattr(sys, "stderr", stream)
    with progress_bar(1000, progress, "fits") as bar, clock(progress, "calibrating"):
        for _ in range(1000):
            bar.update(1)
    return stream and stream.getvalue()


def test_a_log_gets_a_few_plain_lines_and_a_terminal_a_bar(monkeypatch):
    monkeypatch.delenv("TQDM_DISABLE", raising=False)
    log = shown(monkeypatch, io.StringIO())
    assert "\r" not in log and log.count("\n") == 7 and "fits: 1000/1000 after" in log
    assert shown(monkeypatch, io.StringIO(), progress=None) == ""  # it took under two seconds
    assert "\rfits:" in shown(monkeypatch, Terminal())
    assert shown(monkeypatch, None) is None


@pytest.mark.parametrize("stream", [io.StringIO, Terminal])
def test_tqdm_disable_hides_all_progress(monkeypatch, stream):
    monkeypatch.setenv("TQDM_DISABLE", "1")
    assert shown(monkeypatch, stream()) == ""
