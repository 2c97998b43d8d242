"""The cache of compiled kernels, and the second thread that runs them."""

from pathlib import Path

import pytest

from surestep.util.machine import on_two_cores
from tests.helpers import run_python


@pytest.mark.slow
def test_a_change_to_a_kernel_reaches_its_callers_in_other_files():
    head = "from surestep.util.compiler import compiled\n"
    Path("outer.py").write_text(f"{head}from inner import f\n@compiled\ndef g(): return 2 * f()\n")
    for value in (1, 21):
        Path("inner.py").write_text(f"{head}@compiled\ndef f(): return {value}\n")
        assert int(run_python("import outer; print(outer.g())")) == 2 * value


def test_a_job_on_the_second_core_may_ask_for_two_cores_again():
    assert on_two_cores(lambda x: on_two_cores(abs, [x, -x]), [1, 2]) == [[1, 1], [2, 2]]
