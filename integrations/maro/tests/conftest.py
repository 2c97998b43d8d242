import os
import tempfile

import pytest

# Importing MARO unpacks data into the home folder.
_home = tempfile.TemporaryDirectory()
os.environ.update(HOME=_home.name, OMP_NUM_THREADS="1", MKL_NUM_THREADS="1")


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
