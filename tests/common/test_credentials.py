import pytest

from instance_manager.common.channels import split_address
from instance_manager.common.credentials import load_credentials
from instance_manager.common.errors import InvalidInput


@pytest.mark.parametrize("text", ["ca: 2030-01-99", "- " * 1000], ids=["no date", "too deep"])
def test_a_file_that_yaml_cannot_build_is_no_credentials_file(tmp_path, text):
    (file := tmp_path / "a.yaml").write_text(text)
    with pytest.raises(InvalidInput, match="not a credentials file"):
        load_credentials(file)


def test_a_port_with_more_digits_than_python_reads_is_refused():
    with pytest.raises(InvalidInput, match="not an address"):
        split_address("a:" + "1" * 5000)
