import asyncio
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from instance_manager.gateway.models import model_in

TEXT = st.sampled_from(["model", '"model":"x"', "\\", '\\"', "{[", "]}", "é", ""])
VALUES = st.recursive(
    TEXT | st.none(), lambda inner: st.lists(inner) | st.dictionaries(TEXT, inner), max_leaves=6
)


@settings(max_examples=50, deadline=None)
@given(st.dictionaries(TEXT, VALUES), st.sampled_from([None, 1]))
def test_the_scan_agrees_with_a_json_parser(document, indent):
    model = document.get("model")
    found = asyncio.run(model_in(json.dumps(document, indent=indent).encode(), ""))
    assert found == (model if isinstance(model, str) else "")


@pytest.mark.parametrize(
    "body",
    [b"", b'{"model": "\xff"}', b'{"model": "a', b'["model"]', b"[" * 5000, b'"\\' * 99_999],
    ids=range(6),
)
def test_nonsense_names_no_model(body):
    assert asyncio.run(model_in(body, "application/json")) == ""


def test_a_form_names_its_model_even_after_a_file_that_looks_like_the_field():
    field = b'Content-Disposition: form-data; name="%b"\r\n\r\n%b'
    parts = [
        (b"file", b"\r\n" + field % (b"model", b"wrong")),
        (b"model_id", b"no"),
        (b"model", b"m"),
    ]
    body = b"".join(b"--a b\r\n%b\r\n" % (field % part) for part in parts) + b"--a b--\r\n"
    assert asyncio.run(model_in(bytearray(body), 'multipart/form-data; boundary="a b"')) == "m"


@pytest.mark.parametrize("other", ["a*=utf%00''b", "a*=b; a*0=c", "a*=utf-8''\udcff"])
def test_no_other_parameter_spoils_a_forms_boundary(other):
    body = b'--b\r\nContent-Disposition: form-data; name="model"\r\n\r\nm\r\n--b--'
    assert asyncio.run(model_in(body, f"multipart/form-data; {other}; Boundary=b")) == "m"
    assert asyncio.run(model_in(body, f"multipart/form-data; boundary{other[1:]}")) == ""
