"""No attempt starts without its image, and one workload runs one image."""


class Images:
    def __init__(self, world):
        self._timeline, self._digests = world.timeline, {}

    def starting(self, assignment, record):
        if not assignment.image:
            return
        if not record.image_file:
            self._timeline.fail(f"{assignment.attempt_id} starts before its image is pulled")
        # Each revision of a service has a command of its own.
        work = assignment.workload_id.partition("_")[0], *assignment.command
        if work in self._digests:
            self._timeline.note("pinned image run again", assignment.attempt_id)
        is_other = self._digests.setdefault(work, record.image_file) != record.image_file
        # A failover may lose the commit that fixed the digest.
        if is_other and not self._timeline.counts["store failover"]:
            self._timeline.fail(f"workload {work[0]} runs two images")
