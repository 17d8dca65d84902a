"""Which nodes are allowed. Links to /dev/zero (1:5) and the like stand in, so no root is needed."""

import pytest

from instance_manager.agent.isolation import devices

CAPS = 510


def card(uuid, minor, bus="3b", slices=()):
    parts = [{"uuid": u, "gpu_instance": gi, "compute_instance": ci} for u, gi, ci in slices]
    return {
        "uuid": uuid,
        "minor": minor,
        "pci_address": f"00000000:{bus}:00",
        "devices": parts or [{"uuid": uuid}],
    }


WHOLE = card("whole", 1, "af")
SLICED = card("sliced", 0, slices=[("s1", 1, 0), ("s2", 1, 1), ("s3", 2, 0)])


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


@pytest.fixture
def root(tmp_path):
    (tmp_path / "dev").mkdir()
    (tmp_path / "dev/nvidia0").symlink_to("/dev/zero")
    (tmp_path / "dev/nvidia1").symlink_to("/dev/full")
    listed = f"195 nvidia\n{CAPS} nvidia-caps\n509 nvidia-caps-imex-channels\n508 nvidia-uvm\n"
    write(tmp_path / "proc/devices", listed)
    minors = {"gi1": 12, "gi1/ci0": 13, "gi1/ci1": 14, "gi2": 21, "gi2/ci0": 22}
    for name, minor in minors.items():
        file = tmp_path / f"proc/driver/nvidia/capabilities/gpu0/mig/{name}/access"
        write(file, f"DeviceFileMinor: {minor}\nDeviceFileMode: 292\nDeviceFileModify: 1\n")
    for path, minor in {"nvidia/0000:3b": 128, "nvidia/0000:af": 129, "i915/0000:00": 130}.items():
        file = tmp_path / f"sys/bus/pci/drivers/{path}:00.0/drm/renderD{minor}/dev"
        write(file, f"226:{minor}\n")
    return tmp_path


def allowed(root, uuids, numbers):
    rules = devices.rules_for(devices.own_nodes(uuids, [WHOLE, SLICED], root), root)

    def verdict(major, minor):
        return next((r.allow for r in rules if r.major == major and r.minor in (None, minor)), True)

    return {number for number in numbers if verdict(*number)}


@pytest.mark.parametrize(
    ("uuids", "own"),
    [
        ([], set()),
        (["GPU-fake-1"], set()),
        (["whole"], {(1, 7), (226, 129)}),
        (["s2"], {(1, 5), (226, 128), (CAPS, 12), (CAPS, 14)}),
        (["s3"], {(1, 5), (226, 128), (CAPS, 21), (CAPS, 22)}),
    ],
)
def test_an_attempt_has_its_own_nodes_and_those_of_no_gpu(root, uuids, own):
    common = {(1, 3), (195, 254), (195, 255), (508, 0), (508, 1), (509, 0), (226, 130)}
    of_gpus = {(1, 5), (1, 7), (226, 128), (226, 129)}
    of_gpus |= {(195, minor) for minor in range(248)} | {(CAPS, minor) for minor in range(30)}
    assert allowed(root, uuids, common | of_gpus) == common | own


@pytest.mark.parametrize(
    ("gpu", "reason"),
    [
        (card("x", None), "does not give its minor number"),
        (card("x", 2), "/dev/nvidia2 is missing"),
        (card("card", 0, slices=[("x", 3, 0)]), "gpu0/mig/gi3/access does not name"),
        (card("card", 0, slices=[("x", 1, None)]), "does not name"),
    ],
)
def test_a_gpu_whose_nodes_are_unknown_cannot_be_isolated(root, gpu, reason):
    obstacles = devices.obstacles([WHOLE, gpu], root)
    assert list(obstacles) == ["x"]
    assert reason in obstacles["x"]
    with pytest.raises(devices.UnknownNodes):
        devices.own_nodes(["x"], [gpu], root)


@pytest.mark.parametrize(("node", "platform"), [("dxg", "WSL"), ("nvhost-gpu", "Jetson")])
def test_a_way_round_the_cards_nodes_is_an_obstacle_and_is_denied(root, node, platform):
    (root / "dev" / node).symlink_to("/dev/random")
    assert platform in devices.obstacles([WHOLE], root)["whole"]
    assert allowed(root, ["GPU-fake-1"], [(1, 8)]) == set()


def test_a_card_that_is_hidden_under_dev_null_does_not_get_that_denied(root):
    (root / "dev/nvidia2").symlink_to("/dev/null")
    assert allowed(root, [], [(1, 3)]) == {(1, 3)}
    assert list(devices.obstacles([card("x", 2)], root)) == ["x"]
