"""Slurm's accounting records as a trace."""

import csv
import io

import pytest

from tests.running import run, simulate

DAY = "2026-03-02T"
EXPORT = f"""JobID|Account|User|Submit|Start|End|Timelimit|AllocTRES
11|Vision_Lab|ann|{DAY}08:00:00|{DAY}09:00:00|{DAY}11:00:00|1-00:00:00|cpu=16,gres/gpu=16,node=2
11.batch|vision_lab||{DAY}09:00:00|{DAY}09:00:00|{DAY}11:00:00||cpu=8,gres/gpu=8,mem=500M,node=1
12_1|nlp|bob|{DAY}08:30:00|{DAY}11:00:00|{DAY}11:30:00|UNLIMITED|gres/gpu:a100=1,mem=1.50G
13|nlp|bob|{DAY}08:40:00|{DAY}08:40:00|{DAY}08:50:00|30:00|billing=1,cpu=1,mem=4G,node=1
14|nlp|bob|{DAY}08:45:00|None|{DAY}08:46:00|Partition_Limit|
"""


def replayed(tmp_path, content):
    (path := tmp_path / "jobs.txt").write_bytes(content)
    return simulate(path, "--nodes", "8xh100:2", "--replay")


def as_a_spreadsheet_saves_it():
    csv.writer(text := io.StringIO()).writerows(line.split("|") for line in EXPORT.splitlines())
    return text.getvalue().encode("utf-8-sig")


@pytest.mark.parametrize(
    "content",
    [EXPORT.encode(), EXPORT.replace("\n", "|\r\n").encode("utf-16"), as_a_spreadsheet_saves_it()],
    ids=["-P", "-p on Windows", "spreadsheet"],
)
def test_a_job_becomes_a_pod_for_each_node_and_runs_for_as_long_as_it_did(content, tmp_path):
    report = replayed(tmp_path, content)
    found = [
        (p["namespace"], p["name"], len(p["devices"]), p["waitedSeconds"]) for p in report["pods"]
    ]
    assert sorted(found, key=lambda each: each[1]) == [
        ("vision-lab", "job-11-0", 8, 0),
        ("vision-lab", "job-11-1", 8, 0),
        ("nlp", "job-12_1", 1, 5400),
    ]
    assert report["replay"]["usefulGpuHours"] == 32.5
    assert [each.partition(": ")[2] for each in report["warnings"]] == [
        "left out 1 job that had no GPU",
        "left out 1 job that never started",
    ]


def test_a_job_that_cannot_be_read_is_invalid_alone(tmp_path):
    report = replayed(tmp_path, EXPORT.replace(f"{DAY}08:30:00", "Ystday 08:30").encode())
    assert [each["state"] for each in report["pods"]].count("invalid") == 1
    assert "line 4: submit is 'Ystday 08:30'" in report["warnings"][0]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("JobID    Account  AllocTRES\n-------- -------- ---------\n1 a cpu=1,+\n", "without -P"),
        (EXPORT.replace("Submit", "Eligible"), "the field submit is missing; run `sacct -aXP"),
        (EXPORT.replace("gres/gpu", "gres/fpga"), "add gres/gpu to AccountingStorageTRES"),
    ],
)
def test_an_export_that_lacks_something_gets_the_fix(text, words):
    result = run("simulate", "-", "--replay", stdin=text)
    assert result.exit_code == 2 and words in " ".join(result.stderr.split())
