import pytest

from tests.fleet import chaos


@pytest.mark.slow
def test_a_short_chaos_run_breaks_no_promise():
    """Each kind of fault once."""
    assert chaos.main(["--requests=300", f"--faults={len(chaos.FAULTS)}", f"--updates={len(chaos.FAULTS) + 2}"]) == 0
