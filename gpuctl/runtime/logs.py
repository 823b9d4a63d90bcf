"""The two forms of a service's log: a line of text, or a line of JSON.

Code logs as ``log.info("evicted pod=%s error=%s", key, error)``. The words before the first key are
the message, and each ``key=`` of that template becomes a field. Values come from users, so only
the template is ever split, and no value can forge a field or a line.
"""

import functools
import json
import logging
import re
import time

from gpuctl.text import printable

_KEY = re.compile(r" (\w+)=(?=%)")
_PLACEHOLDER = re.compile(r"%[^%]")
_BARE_VALUE = re.compile(r'[^\s"=]+')


def set_up(level: str, form: str) -> None:
    """Send the log to stderr. Libraries are heard from warnings upward."""
    handler = logging.StreamHandler()
    handler.setFormatter(JsonLines() if form == "json" else TextLines())
    logging.basicConfig(level=logging.WARNING, handlers=[handler])
    logging.getLogger("gpuctl").setLevel(level.upper())


class TextLines(logging.Formatter):
    """``TIME LEVEL message key=value key="two words"``."""

    def formatMessage(self, record: logging.LogRecord) -> str:
        message, fields = _parts(record)
        pairs = (f"{key}={_quoted(str(value))}" for key, value in fields.items())
        return printable(" ".join((_time(record), record.levelname, message, *pairs)))


class JsonLines(logging.Formatter):
    """One object a line, with `time`, `level`, `msg` and the fields."""

    def format(self, record: logging.LogRecord) -> str:
        message, fields = _parts(record)
        line = {"time": _time(record), "level": record.levelname.lower(), "msg": message}
        if record.exc_info and record.exc_info[0]:
            fields["traceback"] = self.formatException(record.exc_info)
        return json.dumps(line | fields | line, default=str)


def _time(record: logging.LogRecord) -> str:
    moment = time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(record.created))
    return f"{moment}.{int(record.msecs):03}Z"


def _quoted(value: str) -> str:
    return value if _BARE_VALUE.fullmatch(value) else json.dumps(value, ensure_ascii=False)


@functools.lru_cache(maxsize=1024)
def _pieces(template: str) -> list[tuple[str, str, int]]:
    """Each key with its part of the template and how many arguments that takes, message first."""
    parts = ["", *_KEY.split(template)]
    return [
        (key, text, len(_PLACEHOLDER.findall(text.replace("%%", ""))))
        for key, text in zip(parts[::2], parts[1::2], strict=True)
    ]


def _parts(record: logging.LogRecord) -> tuple[str, dict[str, object]]:
    if not (record.name.startswith("gpuctl") and record.args and isinstance(record.args, tuple)):
        return record.getMessage(), {}
    values: dict[str, object] = {}
    rest = record.args
    for key, text, count in _pieces(str(record.msg)):
        own, rest = rest[:count], rest[count:]
        keeps_its_type = text in ("%s", "%d") and isinstance(own[0], int | dict)
        values[key] = own[0] if keeps_its_type else text % own
    return str(values.pop("")), values
