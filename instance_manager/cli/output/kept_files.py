"""What `gim show` says of the files that a job keeps."""

import shlex

from instance_manager.cli.output.formatting import timestamp
from instance_manager.common.units import format_file_size, plural
from instance_manager.v1.workload_pb2 import KeptFiles, Workload


def kept_facts(workload: Workload) -> dict[str, str]:
    stored = [kept for kept in workload.kept if kept.tree_id]
    # A replica's other parts need not write any, so the lead's remark is the one to show.
    remarks = (kept.detail for kept in sorted(workload.kept, key=lambda kept: kept.rank))
    return {
        "keeps": shlex.join(workload.spec.keep),
        "stored": _stored(stored) if stored else "",
        "storing": _storing(workload.owed[:]) if workload.owed else "",
        "kept files": next((text for text in remarks if text and text not in workload.reason), ""),
    }


def _stored(stored: list[KeptFiles]) -> str:
    latest = max(stored, key=lambda kept: kept.ended_at)
    size = format_file_size(sum(kept.file_bytes for kept in stored))
    source = latest.node if len(stored) == 1 else plural(len(stored), "part")
    return f"{size} from {source}, as of {timestamp(latest.ended_at)}"


def _storing(owed: list[KeptFiles]) -> str:
    first, others = owed[0], f" and {len(owed) - 1} more" * (len(owed) > 1)
    done, total = sum(each.sent_bytes for each in owed), sum(each.file_bytes for each in owed)
    share = f", {100 * done // total}% of {format_file_size(total)}" if total else ""
    detail = f"; {first.detail}" * bool(first.detail)
    return f"from {first.node}{others}{share}, due by {timestamp(first.deadline)}{detail}"
