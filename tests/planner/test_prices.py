"""A price list gives the clean file's result, or a message that names the cause."""

import csv
import re

import pytest

from gpuctl.errors import InputError
from gpuctl.inputs.prices.reading import read_prices
from tests import fleets
from tests.fleets import bind, machine, replica
from tests.running import EXAMPLE, as_stdin, plan, run


@pytest.fixture
def saved(tmp_path):
    def write(text, encoding="utf-8"):
        (path := tmp_path / "prices.csv").write_bytes(text.encode(encoding))
        return str(path)

    return write


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("type,hourly\na,3.912\nb,1200.5\n", "utf-8"),
        (
            "Preise 2027;\r\n\r\nType;Hourly\r\na;3,912 €\r\nb;1.200,50 €\r\nSumme;1.204,41 €\r\n",
            "cp1252",
        ),
        ('Instance Type,Price per hour (USD)\nA,$3.912\nB,"$1,200.50"\n', "utf-8-sig"),
        ("type\thourly\tnote\na\tUSD 3.912/h\tx\nb\t1 200.5\t\nunused\t\t\n", "utf-16"),
        ('type,hourly\na,"3,912"\nb,"1200,5"\n', "utf-8"),
    ],
)
def test_a_list_reads_as_spreadsheets_save_it(text, encoding, saved):
    rows = read_prices([saved(text, encoding)]).rows
    assert {row.type.lower(): row.hourly for row in rows} == {"a": 3.912, "b": 1200.5}


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("type,colour\na,300\n", "the columns are 'type,colour'"),
        ("type,price\na,300\n", "nothing says if '300' is for an hour or a month"),
        ('type,hourly\na,"3,912"\n', "line 2: '3,912' may be a fraction or thousands"),
        ("type;hourly\na;1.200\nb;0,5\n", "fraction or thousands"),
        ("type,hourly\na,3,91\n", "3 cells under 2 columns"),
        ("type,hourly\na,-1\n", "line 2: '-1' is not a price"),
        ("type,hourly\na,n/a\n", "not a price"),
        ("type,hourly\na,1.2.3\n", "not a price"),
        ("type,hourly\na,$1\nb,€1\n", "prices in $ and €"),
        ("type,hourly\na,1\nA,2\n", "two different rows"),
        ("type,hourly,capacity_type\na,1,cheap\n", "write on-demand, spot"),
        ("type,hourly,max_nodes\na,1,many\n", "max_nodes is 'many'"),
        ("type,hourly\n", "has no price"),
    ],
)
def test_what_could_be_misread_is_refused(text, said, saved):
    with pytest.raises(InputError, match=re.escape(said)):
        read_prices([saved(text)])


@pytest.mark.parametrize("rows", ["small,1,\n", "small,1,\nlarge,,\n", "small,1,\nlarge,1,spot\n"])
def test_a_gpu_type_with_no_price_is_an_error(rows, saved):
    dump = as_stdin([*machine("n0", "small"), *machine("n1", "large")])
    result = run("plan", "-", "--prices", saved("type,hourly,capacity_type\n" + rows), stdin=dump)
    assert (result.exit_code, "no price for large" in result.stderr) == (2, True)


def test_a_spot_node_has_the_spot_price(saved):
    objects = [*machine("n0", "small"), *machine("n1", "small")]
    objects[0]["metadata"]["labels"]["eks.amazonaws.com/capacityType"] = "SPOT"
    objects.append(bind(replica("a", 0, "plain"), "n1"))
    path = saved("type,hourly,capacity_type\nsmall,3,On-Demand\nsmall,1,Spot\n")
    report = plan("--prices", path, objects=objects)
    assert (report["plan"]["hourlyCost"]["now"], report["plan"]["remove"]) == (4, ["n0"])
    assert plan("--prices", path, "--allow", "spot", objects=objects)["plan"]["remove"] == ["n1"]


def test_without_prices_a_card_costs_one_and_a_type_is_its_cards():
    report = plan(EXAMPLE, "--no-waiting", "--max-moves", 0)
    assert all(re.fullmatch(r"\dx[A-Z]\w+", node["type"]) for node in report["nodes"])
    assert report["plan"]["hourlyCost"]["planned"] == report["summary"]["gpus"]
    assert "a card costs 1" in run("plan", EXAMPLE).stdout


def test_every_output_has_the_same_figures_and_names_stay_text(saved):
    name = "=<img src=x>\x1b[2J"
    objects = [
        *machine("n0", "small"),
        *machine("n1", "small"),
        bind(replica("a", 0, "plain"), "n1"),
    ]
    objects[-1]["metadata"]["namespace"] = name
    for node in objects[0], objects[2]:
        node["metadata"]["labels"] |= {"pool": name, fleets.ZONE: name}
    path = saved("type,hourly\nsmall,€2.5\n")

    def output(form):
        return run("plan", "-", "--prices", path, "-o", form, stdin=as_stdin(objects)).stdout

    for form in ("table", "html"):
        assert "saves €1,825 a month (50%): from €5.00 to €2.50 an hour" in output(form)
        assert "\x1b" not in output(form)
    assert "<img" not in output("html") and "://" not in output("html")
    rows = list(csv.reader(output("csv").splitlines()))
    assert rows[1][:4] == ["total", "fleet", "5.0", "2.5"]
    assert {row[0] for row in rows if row[1].startswith("'=")} == {"pool", "zone", "team"}
