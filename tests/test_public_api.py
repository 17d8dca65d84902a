import re

from tools.public_api import commands, offered, pinned


def test_nothing_that_was_offered_has_gone_or_changed():
    assert sorted(pinned() - offered()) == []


def test_nothing_is_offered_by_accident():
    """If it is meant to be kept for good, pin it with `python -m tools.public_api`."""
    assert sorted(offered() - pinned()) == []


def test_the_manual_names_every_command_and_every_key_of_a_file(pytestconfig):
    docs = pytestconfig.rootpath / "docs"
    reference, manual = (docs / "reference.md").read_text(), "".join(map(_text, docs.glob("*.md")))
    keys = {
        line.rpartition(" ")[2] for line in offered() if re.match(r"(?!gim key )[a-z ]+ key ", line)
    }

    assert [path for path, _ in commands() if f"`{path}" not in reference] == []
    assert [key for key in keys if not re.search(rf"`{key}`|\b{key}:", manual)] == []


def test_every_link_in_the_manual_leads_somewhere(pytestconfig):
    broken = []
    for page in (pytestconfig.rootpath / "docs").rglob("*.md"):
        for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", _text(page)):
            target = page.parent / file if file else page
            # The tests also run beside an installed wheel, where the source is missing.
            if file.startswith("../") and not (pytestconfig.rootpath / "proto").exists():
                continue
            if not target.exists() or (anchor and anchor not in _anchors(target)):
                broken.append(f"{page.name}: {file}#{anchor}")
    assert broken == []


def _text(path):
    return path.read_text(encoding="utf-8")


def _anchors(page):
    headings = re.findall(r"^#+ (.*)", _text(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}
