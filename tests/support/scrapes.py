"""Asking a server's HTTP ports, as a page or Prometheus does."""

from prometheus_client.parser import text_string_to_metric_families

from tests.support.browser import request


def get(url, token, tls=None, **headers):
    return request(url, headers={"Authorization": f"Bearer {token}", **headers}, tls=tls)


def scrape(url, token):
    """By name and label values."""
    reply = get(f"{url}metrics", token)
    assert reply.status == 200, reply.body
    families = text_string_to_metric_families(reply.body.decode())
    samples = (sample for family in families for sample in family.samples)
    return {(s.name, *(value for _, value in sorted(s.labels.items()))): s.value for s in samples}
