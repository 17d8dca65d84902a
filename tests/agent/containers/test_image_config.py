import pytest

from instance_manager.agent.containers.image_config import read_config
from instance_manager.common.errors import GimError
from tools.fuzz_parsers.archives import sif_with


@pytest.mark.parametrize(
    "text",
    [
        "[]",
        "[" * 5000,
        '{"Cmd": "sh"}',
        '{"Env": [1]}',
        '{"WorkingDir": 1}',
        r'{"Cmd": ["\u0000"]}',
    ],
    ids=range(6),
)
def test_a_malformed_configuration_is_the_images_fault(tmp_path, text):
    (file := tmp_path / "a.sif").write_bytes(sif_with(text.encode()))
    with pytest.raises(GimError, match="malformed"):
        read_config(file)
