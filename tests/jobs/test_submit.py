import os
import subprocess
import sys
from importlib import metadata
from types import SimpleNamespace

import pytest

from jobs import submit
from llm.errors import UserError


class LocalJobs:
    """A Jobs API whose cluster is this venv."""

    _server_ray_version = metadata.version("ray")

    def submit_job(self, entrypoint):
        path = {"PATH": os.path.dirname(sys.executable)}
        return subprocess.run(entrypoint, shell=True, env=path, capture_output=True).returncode

    def get_job_info(self, job):
        return SimpleNamespace(status=SimpleNamespace(is_terminal=lambda: 1), driver_exit_code=job)

    def delete_job(self, job):
        pass


def test_libraries_are_installed_only_where_one_does_not_suit(monkeypatch):
    assert submit._missing_libraries(LocalJobs()) == []
    monkeypatch.setattr(metadata, "requires", lambda _: ["ray[data]>=2", "numpy<1"])
    ours = ["ray[data]", f"numpy=={metadata.version('numpy')}"]
    assert submit._missing_libraries(LocalJobs()) == ours


def test_a_cluster_with_another_python_is_refused(monkeypatch):
    monkeypatch.setattr(submit, "PYTHON", "3.99")
    with pytest.raises(UserError, match=r"an image with Python 3\.99"):
        submit._missing_libraries(LocalJobs())
