"""Metrics, logs and the live page."""

import pytest
from playwright.sync_api import expect
from prometheus_client.parser import text_string_to_metric_families

from tests.support.programs import browser_page
from tests.support.services import HTTP
from tests.support.waiting import wait_until

pytestmark = [pytest.mark.slow, pytest.mark.vllm]

HOSTILE = '<img/src=x/onerror=alert(1)>"'


def metric(service, name, **labels):
    families = text_string_to_metric_families(HTTP.get(f"{service.url}/metrics").text)
    samples = [sample for family in families for sample in family.samples if sample.name == name]
    return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())


def generate(service, **fields):
    body = {"prompt": "a", "sampling_params": {"ignore_eos": True}} | fields
    return HTTP.post(f"{service.url}/generate", json=body).json()


def test_metrics_count_what_happened(fleet):
    def counts():
        return [
            metric(fleet.balancer, "baton_requests_total", outcome="length"),
            metric(fleet.balancer, "baton_requests_total", outcome="invalid_request"),
            sum(metric(replica, "baton_replica_tokens_generated_total") for replica in fleet.replicas.values()),
            metric(fleet.coordinator, "baton_updates_total", outcome="committed"),
            metric(fleet.coordinator, "baton_update_pause_seconds_count"),
        ]

    before = counts()
    generate(fleet.balancer), generate(fleet.balancer), generate(fleet.balancer, prompt="x" * 9000)
    fleet.publish()
    assert [after - earlier for earlier, after in zip(before, counts(), strict=True)] == [2, 1, 12, 1, 2]
    for service in (fleet.coordinator, fleet.balancer, *fleet.replicas.values()):
        assert metric(service, "baton_version") == max(fleet.models)


def test_logs_carry_the_request_id_and_it_cannot_forge_a_line(fleet):
    [span] = generate(fleet.balancer, request_id='a"\nERROR forged')["spans"]
    tag = r'request_id="a\"\nERROR forged"'
    assert f"{tag} ended=length tokens=6" in fleet.balancer.log
    assert f"{tag} left=length" in fleet.replicas[span["replica"]].log


def test_the_live_page_shows_the_fleet_as_text_and_needs_nothing_from_outside(fleet):
    keys = {"BATON_API_KEY": "open-sesame"}
    locked = fleet.start("balancer", "--coordinator", fleet.address, env=keys)
    guest = fleet.add_replica("--id", HOSTILE)
    guest.id = HOSTILE
    fleet.wait_serving(guest)
    fleet.publish()
    expect.set_options(timeout=120_000)
    with browser_page() as page:
        page.goto(locked.url)
        for key, shown in (("wrong", "#notice"), ("open-sesame", "main")):
            page.fill("#key", key)
            page.click("button")
            expect(page.locator(shown)).to_be_visible()
        expect(page.locator("#serving")).to_have_text("3 of 3")
        expect(page.locator("#steps")).to_have_text(str(len(fleet.models) - 1))
        expect(page.locator("#replicas tr", has_text=HOSTILE)).to_contain_text(f"serving{max(fleet.models)}")
        newest = page.locator("#updates tr").first
        expect(newest).to_contain_text(str(max(fleet.models)))
        wait_until(lambda: (newest.locator(".pause").bounding_box() or {}).get("width"))
        expect(page.locator("#updates")).to_contain_text(HOSTILE)
        generate(fleet.balancer)
        expect(page.locator("#peak")).not_to_have_text("peak 0")
        assert page.locator("img").count() == 0

        guest.stop()
        expect(page.locator("#serving")).to_have_text("2 of 2")
        locked.stop()
        expect(page.locator("#notice")).to_contain_text("does not answer")
        assert page.errors == []
        assert set(page.requested) == {f"{locked.url}/", f"{locked.url}/live"}
    del fleet.replicas[next(name for name, each in fleet.replicas.items() if each is guest)]
