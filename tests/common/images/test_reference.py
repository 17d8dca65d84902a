import pytest

from instance_manager.common.errors import InvalidInput
from instance_manager.common.images.reference import parse_image

DIGEST = "sha256:" + "0a" * 32


@pytest.mark.parametrize(
    ("text", "full"),
    [
        ("ubuntu", "docker.io/library/ubuntu:latest"),
        ("docker://ubuntu:24.04", "docker.io/library/ubuntu:24.04"),
        ("index.docker.io/vllm/vllm-openai", "docker.io/vllm/vllm-openai:latest"),
        ("localhost/a", "localhost/a:latest"),
        ("localhost:5000", "docker.io/library/localhost:5000"),
        ("Registry.Example:5000/a/b__c/d--e:V_1.x", "registry.example:5000/a/b__c/d--e:V_1.x"),
        ("[::1]:5000/a", "[::1]:5000/a:latest"),
        (f"a/b@{DIGEST}", f"docker.io/a/b@{DIGEST}"),
        (f"a/b:1@{DIGEST}", f"docker.io/a/b:1@{DIGEST}"),
    ],
)
def test_a_name_gets_dockers_defaults(text, full):
    assert str(parse_image(text)) == full
    assert parse_image(full) == parse_image(text)


@pytest.mark.parametrize(
    "text",
    [
        *("", "Ubuntu", "a b", "a:", "a:-x", "a//b", "a/../b", "-a", "a\n", "é", "a:é", "a" * 256),
        *("./a.sif", "/images/a.sif", "oras://a/b", "docker://docker://a", "a@sha256:12", "a@"),
        *("host:99999/a", "host:0/a", "a_b.example/a", "me:hunter2@host.example/a"),
    ],
)
def test_a_bad_name_is_refused_without_being_repeated(text):
    with pytest.raises(InvalidInput, match="not an image's name") as refusal:
        parse_image(text)
    assert "hunter2" not in str(refusal.value)


def test_the_limit_on_a_name_counts_dockers_defaults():
    longest = parse_image("a" * (255 - len("docker.io/library/")))
    assert parse_image(str(longest)) == longest
    with pytest.raises(InvalidInput, match="255"):
        parse_image("a" * 255)
