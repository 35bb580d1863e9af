"""The live page in Chromium, while replicas die, freeze and sleep behind a balancer of several workers."""

import re
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
from playwright.sync_api import expect

from baton import FleetClient, WeightPublisher
from baton_coordinator.vacancies import Vacancies
from tests.support import models
from tests.support.programs import browser_page
from tests.support.services import HTTP, Fleet
from tests.support.waiting import wait_until


@pytest.mark.slow
def test_the_page_tells_the_truth_through_sleep_losses_and_the_end(llama, tmp_path):
    expect.set_options(timeout=120_000)
    with Fleet(tmp_path, llama, env={"BATON_HEARTBEAT_SECONDS": "2"}).with_replicas(2) as fleet, browser_page() as page:
        balancer = fleet.start("balancer", "--coordinator", fleet.address, "--workers", 3)
        page.goto(balancer.url)
        serving = page.locator("#serving")
        expect(serving).to_have_text("2 of 2")

        control = FleetClient(fleet.address)
        control.sleep(replicas=["r1"])
        expect(serving).to_have_text("1 of 2, 1 asleep")
        control.sleep()
        expect(serving).to_have_text("0 of 2, 2 asleep")
        with ThreadPoolExecutor(9) as pool:  # Each connection may reach another worker.
            replies = [pool.submit(HTTP.post, f"{balancer.url}/generate", json={"prompt": "a"}) for _ in range(9)]
            expect(page.locator("#queued")).to_have_text("9")
            control.wake()
            assert [reply.result().status_code for reply in replies] == [200] * 9
        expect(serving).to_have_text("2 of 2")

        fleet.replicas["r1"].signal(signal.SIGSTOP)
        expect(serving).to_have_text("1 of 2")
        with WeightPublisher(fleet.address, "grpc") as publisher:
            publisher.update_weights(models.load(llama), 1)
        expect(page.locator("#updates")).to_contain_text("r0")
        expect(page.locator("#updates")).not_to_contain_text("serving")
        wait_until(lambda: 'replica="r1"' not in HTTP.get(f"{fleet.coordinator.url}/metrics").text)
        page.reload()
        expect(serving).to_have_text("1 of 2")
        expect(page.locator("#replicas .lost")).to_have_count(1)

        fleet.replicas["r1"].kill()
        fleet.add_replica("--id", "new\u202e")
        expect(serving).to_have_text("2 of 2")
        expect(page.locator("#replicas td:first-child")).to_have_text(["r0", "new⟨U+202E⟩"])
        expect(page.locator("#replicas .lost")).to_have_count(0)

        balancer.stop()
        expect(page.locator("#notice")).to_contain_text(re.compile(r"what it said at \d\d:\d\d:\d\d"))
        expect(page.locator("main")).to_have_css("opacity", "0.5")
        assert page.errors == []


@pytest.mark.parametrize(
    ("events", "lost"),
    [
        ("heard a, heard b, heard a, lost a", ["a"]),
        ("heard a, lost a, heard a", []),
        ("heard a, lost a, heard b", []),
        ("heard a, heard b, lost a", []),  # The new one came before the old one's silence was noticed.
        ("heard a, heard b, heard a, lost a, lost b, heard b", ["a"]),
        ("heard a, heard b, heard a, lost a, lost b, heard c", ["b"]),
        ("heard a, left a", []),
    ],
)
def test_a_lost_replica_is_missed_until_one_replaces_it(events, lost):
    vacancies = Vacancies()
    for event in events.split(", "):
        kind, name = event.split()
        getattr(vacancies, f"on_{kind}")(name)
    assert vacancies.ids == lost
