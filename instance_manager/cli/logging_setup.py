"""A command's warnings, and a server's or an agent's log. Each record takes one line."""

import datetime
import json
import logging

from instance_manager.cli.output.render import printable


class _TextFormatter(logging.Formatter):
    """Formats a record as text, escaping the control characters that users may have supplied."""

    def formatMessage(self, record: logging.LogRecord) -> str:
        return printable(super().formatMessage(record))


class _JsonFormatter(logging.Formatter):
    """Formats a record as a JSON object, leaving out the empty fields."""

    def format(self, record: logging.LogRecord) -> str:
        fields = {
            "time": datetime.datetime.fromtimestamp(record.created, datetime.UTC).isoformat(),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
            "event": getattr(record, "event", None),
            "exception": record.exc_info and self.formatException(record.exc_info),
        }
        return json.dumps({key: value for key, value in fields.items() if value})


def show_warnings() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_TextFormatter("gim: %(message)s"))
    logging.basicConfig(handlers=[handler])


def start_logging(as_json: bool) -> None:
    handler = logging.StreamHandler()
    text = _TextFormatter("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%d %H:%M:%S")
    handler.setFormatter(_JsonFormatter() if as_json else text)
    logging.basicConfig(level=logging.INFO, force=True, handlers=[handler])
