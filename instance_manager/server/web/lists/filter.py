"""The filter's words. A workload must match them all, whatever their case."""

from typing import Final

from instance_manager.common.errors import InvalidInput
from instance_manager.scheduler.resources.gpu_names import GpuKind, name_matches
from instance_manager.server.web.lists.entries import SEPARATOR, ListEntry
from instance_manager.state.limits.names import is_workload_id

# Each word is a pass over the whole queue.
MAX_WORDS: Final = 10
MAX_LENGTH: Final = 1_000
_TAGS: Final = ("owner:", "project:", "pool:", "node:", "label:", "is:")


class ListFilter:
    """What was typed into the page's filter, and the array whose members are wanted, if any."""

    def __init__(self, query: str, array_id: str = "") -> None:
        self._words = words = list(dict.fromkeys(query.casefold().split()))
        if len(words) > MAX_WORDS or len(query) > MAX_LENGTH:
            raise InvalidInput(
                f"a filter may have {MAX_WORDS} words and {MAX_LENGTH:,} characters; shorten it"
            )
        if array_id and not (is_workload_id(array_id) and len(array_id) <= MAX_LENGTH):
            raise InvalidInput("`array` must be the id of an array")
        words += [array_id] * bool(array_id)
        self.folds_arrays = not array_id
        # The narrowest id that it names. Only that workload, or that array's members, can match.
        self.id = max(filter(is_workload_id, words), key=len, default="")
        self._whose = [word for word in words if word.startswith(("owner:", "project:"))]

    def select(self, entries: list[ListEntry]) -> list[ListEntry]:
        for word in self._words:
            if not entries:
                break
            entries = _matching(word, entries)
        return entries

    def may_match(self, owner: str, project: str) -> bool:
        """A test that needs only what the history lists beside an id."""
        tags = f"owner:{owner}".casefold(), f"project:{project}".casefold()
        return all(word in tags or word in _TAGS for word in self._whose)


def _matching(word: str, entries: list[ListEntry]) -> list[ListEntry]:
    if word in (*_TAGS, "model:"):  # It is still being typed.
        return entries
    if is_workload_id(word):
        return [entry for entry in entries if entry.id == word or entry.array_id == word]
    if word.startswith("model:"):
        name, known = word.removeprefix("model:"), {entry.models for entry in entries}
        found = {some for some in known if any(_is_model(name, model) for model in some)}
        return [entry for entry in entries if entry.models in found]
    if not word.startswith(_TAGS):
        return [entry for entry in entries if word in entry.name or word in entry.text]
    # A label without a value stands for any value.
    tag = SEPARATOR + word + ("=" if word.startswith("label:") and "=" not in word else SEPARATOR)
    return [entry for entry in entries if tag in entry.tags]


def _is_model(name: str, model: str) -> bool:
    return name_matches(name, GpuKind(model, 0, sliced=False))
