"""Credentials in URLs and secret parameters are masked, and other text is unchanged."""

import shlex
import string
from urllib.parse import quote

import pytest
from hypothesis import given
from hypothesis import strategies as st

from advhub import InputError
from advhub.redaction import redact_credentials, redact_labels, redact_nested


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("s3://key:se/cr@et@bucket/run", "s3://***@bucket/run"),
        ("ftp://me:123@host:21/run", "ftp://***@host:21/run"),
        ("https://token@host/run", "https://***@host/run"),
        ("simplecache::sftp://me:two words@host/run", "simplecache::sftp://***@host/run"),
        ("Cannot open 'az://box/run?sv=1&sig=a%2Fb='.", "Cannot open 'az://box/run?sv=***&sig=***'."),
        ("--out=ftp://a:b@one/x --data ftp://c:d@two/y", "--out=ftp://***@one/x --data ftp://***@two/y"),
        ("a(url='s3://b/c?sig=d',steps=5)", "a(url='s3://b/c?sig=***',steps=5)"),
        ('a(api_key = sk-b, steps=5)+c(hfToken="d, e)")', "a(api_key = ***, steps=5)+c(hfToken=***)"),
        ("a(auth=('b', 'c)'), steps=5)", "a(auth=***, steps=5)"),
        ("a(headers={'X-Api-Key': 'b', 'Accept': 'c'})", "a(headers={'X-Api-Key': ***, 'Accept': 'c'})"),
        ("Cannot read 'a(password=\\'b c\\', d=\"e\"'.", "Cannot read 'a(password=***, d=\"e\"'."),
        ("a(client_secret='truncated te", "a(client_secret=***"),
        ("GET /predict?token=b&model=c failed", "GET /predict?token=***&model=c failed"),
    ],
)
def test_redact_credentials_masks_user_information_and_query_values(text, expected):
    assert redact_credentials(text) == expected
    assert redact_credentials(expected) == expected
    assert str(InputError(text)) == expected


@pytest.mark.parametrize(
    "text",
    [
        "keras-hub:hf://timm/resnet18@main",
        "--ray-address ray://head:10001 --out me@home",
        "http://[::1]:9000/run",
        "file:///home/me@work/run",
        "Did you mean s3://bucket/run? Set eps=1.",
        "oip:https://host/v2/models/a(token_env=KEY, max_tokens=5, class_token=True, weights_key='ema')",
    ],
)
def test_redact_credentials_keeps_text_without_credentials(text):
    assert redact_credentials(text) == text


@given(st.text(string.ascii_letters + string.digits + string.punctuation, max_size=12), st.booleans())
def test_redact_credentials_masks_any_password_in_a_command(prefix, is_encoded):
    password = f"{quote(prefix, safe='') if is_encoded else prefix}SECRET"
    command = shlex.join(["advhub", "audit", "--out", f"sftp://me:{password}@host/run", "--eps", "1"])
    redacted = redact_credentials(command)
    assert "SECRET" not in redacted
    assert redacted.endswith("--eps 1")


@given(st.text(max_size=12))
def test_redact_credentials_masks_any_secret_parameter(prefix):
    spec = f"remote(api_key={prefix + 'SECRET'!r}, steps=5)"
    assert redact_credentials(spec) == "remote(api_key=***, steps=5)"
    assert "SECRET" not in redact_credentials(repr(spec))


@given(st.lists(st.sampled_from(["a", "a(token=1)", "a(token=2)", "a(token=***)", "a(token=***) #2"])))
def test_redact_labels_keeps_distinct_labels_distinct(labels):
    redacted_labels = list(redact_labels(labels).values())
    assert len(set(redacted_labels)) == len(set(labels))
    assert list(redact_labels(redacted_labels).values()) == redacted_labels


def test_redact_nested_masks_keys_and_values_under_secret_names():
    settings = {"a(token=1)": {"password": 1234, "auth": ["b", "c"], "use_auth": False}, "a(token=2)": 5}
    assert redact_nested(settings) == {
        "a(token=***)": {"password": "***", "auth": ["***", "***"], "use_auth": False},
        "a(token=***) #2": 5,
    }
