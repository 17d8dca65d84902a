"""Which service has each model's name. Gateways route by it, so only one may."""

from collections.abc import Mapping, Sequence

from gim_storage import Storage
from instance_manager.common.errors import AlreadyExists
from instance_manager.state.tables import MODEL_NAMES, version_of
from instance_manager.state.transactions import Transaction


def claim_models(
    storage: Storage, before: Mapping[str, Sequence[str]], after: Mapping[str, Sequence[str]]
) -> Transaction:
    """Give services the models in `after`, in place of those in `before`. Both are by id.

    A model may move between two of these services. Raises AlreadyExists if another has it.
    """
    old = {model: key for key, models in before.items() for model in models}
    new: dict[str, str] = {}
    for key, models in after.items():
        for model in models:
            if new.setdefault(model, key) != key:
                raise AlreadyExists(f"two services serve the model {model!r}; leave it to one")
    writes, conditions = [MODEL_NAMES.delete(model) for model in old if model not in new], []
    for model, key in new.items():
        if old.get(model) != key:
            holder = MODEL_NAMES.get(storage, model)
            if holder and model not in old:
                raise AlreadyExists(
                    f"service {holder.value} serves the model {model!r} already; "
                    "remove it there first, or choose another name"
                )
            writes.append(MODEL_NAMES.put(model, key))
            conditions.append(MODEL_NAMES.at(model, version_of(holder)))
    return Transaction(tuple(writes), tuple(conditions))
