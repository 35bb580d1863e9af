import pytest

from tests.fleet import chaos


@pytest.mark.slow
def test_a_short_chaos_run_breaks_no_promise():
    """Each kind of fault once, on a slowed engine: the same requests are in flight, and cost far less."""
    sizes = ["--requests=300", f"--faults={len(chaos.FAULTS)}", f"--updates={len(chaos.FAULTS) + 3}"]
    assert chaos.main([*sizes, "--max-tokens=40", "--step-seconds=0.03", "--heartbeat=3", "--long-cut=1.5"]) == 0
