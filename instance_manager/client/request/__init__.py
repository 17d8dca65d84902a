"""A workload as users write it, in flags, keyword arguments or a file."""

from instance_manager.client.request.reading import submission_for, submission_of, submissions_in

__all__ = ["submission_for", "submission_of", "submissions_in"]
