import json
import logging

from gpuctl.runtime.logs import JsonLines, TextLines

FORGERY = 'x node=b\n2026-01-01T00:00:00.000Z ERROR "down"'


def record(template, *values, name="gpuctl.server", exc_info=None):
    made = logging.LogRecord(name, logging.WARNING, "", 0, template, values, exc_info)
    made.created, made.msecs = 0, 5
    return made


def test_a_value_stays_one_field_of_one_line():
    entry = record("evicted pod=%s count=%d error=%s", "ml/a", 2, ValueError(FORGERY))
    assert TextLines().format(entry) == (
        "1970-01-01T00:00:00.005Z WARNING evicted pod=ml/a count=2 "
        'error="x node=b\\n2026-01-01T00:00:00.000Z ERROR \\"down\\""'
    )
    assert json.loads(JsonLines().format(entry)) == {
        "time": "1970-01-01T00:00:00.005Z",
        "level": "warning",
        "msg": "evicted",
        "pod": "ml/a",
        "count": 2,
        "error": FORGERY,
    }


def test_arguments_may_stand_in_the_message_or_share_a_field():
    line = json.loads(JsonLines().format(record("%s is 100%% full cards=%d,%d", "a b=c", 0, 1)))
    assert (line["msg"], line["cards"], "b" in line) == ("a b=c is 100% full", "0,1", False)


def test_a_traceback_and_a_librarys_message_are_one_line_of_json():
    error = KeyError("bug")
    text = JsonLines().format(record("a=%s", 1, name="aiohttp", exc_info=(KeyError, error, None)))
    assert "\n" not in text
    assert (json.loads(text)["msg"], json.loads(text)["traceback"]) == ("a=1", "KeyError: 'bug'")
