"""Providers' price lists, in the layouts of their sources, and commitments. Figures are made up."""

import csv
import io
import json

import pytest
from freezegun import freeze_time

from gpuctl.errors import InputError
from gpuctl.inputs.prices.reading import read_prices
from tests import fleets
from tests.inputs.written import GPU, node, pod
from tests.running import as_stdin, plan, run

REGION = "topology.kubernetes.io/region"
# https://github.com/skypilot-org/skypilot-catalog, catalogs/v7/aws/vms.csv and gcp/vms.csv
SKYPILOT_AWS = """\
InstanceType,AcceleratorName,AcceleratorCount,vCPUs,MemoryGiB,GpuInfo,Price,SpotPrice,Region,AvailabilityZone
a1.large,,,2.0,4.0,,0.051,0.051000,us-east-1,use1-az2
g4dn.12xlarge,T4,4.0,48.0,192.0,"{'Gpus': [{'Count': 4}]}",4.0,1.500000,us-east-1,use1-az2
g4dn.12xlarge,T4,4.0,48.0,192.0,"{'Gpus': [{'Count': 4}]}",4.0,1.600000,us-east-1,use1-az4
g4dn.12xlarge,T4,4.0,48.0,192.0,"{'Gpus': [{'Count': 4}]}",4.9,,eu-west-1,euw1-az1
g4dn.xlarge,T4,1.0,4.0,16.0,"{'Gpus': [{'Count': 1}]}",0.5,0.200000,us-east-1,use1-az2
g5g.xlarge,T4g,1.0,4.0,8.0,"{'Gpus': [{'Count': 1}]}",0.4,0.100000,us-east-1,use1-az2
g6.xlarge,L4,1.0,4.0,16.0,"{'Gpus': [{'Count': 1}]}",0.3,,us-east-1,use1-az2
"""
SKYPILOT_GCP = """\
InstanceType,vCPUs,MemoryGiB,AcceleratorName,AcceleratorCount,GpuInfo,Region,AvailabilityZone,Price,SpotPrice
a2-highgpu-1g,12.0,85.0,,,,us-central1,us-central1-a,0.75,0.3
n1-standard-16,16.0,60.0,,,,us-central1,us-central1-a,0.76,0.2
,,,A100,1,A100,us-central1,us-central1-a,3.0,1.0
,,,T4,1,T4,us-central1,us-central1-a,0.35,0.1
,,,T4,4,T4,us-central1,us-central1-a,1.4,0.4
"""
# https://github.com/opencost/opencost, pkg/cloud/provider/csvprovider.go
OPENCOST = """\
EndTimestamp,InstanceID,Region,AssetClass,InstanceIDField,InstanceType,MarketPriceHourly,Version
2027-01-17 23:34:22 UTC,n0,,node,metadata.name,,1.5,
2027-01-17 23:34:22 UTC,Tesla-T4,,gpu,nvidia.com/gpu.product,,0.625,
2027-01-17 23:34:22 UTC,pvc-1,,pv,metadata.name,,0.01,
"""
COMPARISON = """\
Name,API Name,Instance Memory,vCPUs,On Demand,Linux Reserved cost,Linux Spot Average cost
G4DN 12xlarge,g4dn.12xlarge,192.0 GiB,48 vCPUs,$4.0000 hourly,$2.5000 hourly,unavailable
"""
# Each is a term, its attributes, its unit and price, and how its product differs from plain Linux.
YEAR = {"LeaseContractLength": "1yr", "OfferingClass": "standard"}
AWS_PRICES = [
    ("OnDemand", {}, "Hrs", "6.2", {"Operating System": "Windows"}),
    ("OnDemand", {}, "Hrs", "4.0000000000", {}),
    ("OnDemand", {}, "Hrs", "4.4", {"Tenancy": "Dedicated"}),
    ("OnDemand", {}, "Hrs", "4.8", {"Pre Installed S/W": "SQL Web"}),
    ("OnDemand", {}, "Hrs", "0.0", {"CapacityStatus": "AllocatedCapacityReservation"}),
    ("OnDemand", {}, "Hrs", "3.1", {"MarketOption": "CapacityBlock"}),
    ("OnDemand", {}, "Hrs", "4.9", {"Region Code": "eu-west-1"}),
    ("Reserved", YEAR | {"PurchaseOption": "All Upfront"}, "Quantity", "20000", {}),
    ("Reserved", YEAR | {"PurchaseOption": "No Upfront"}, "Hrs", "2.5", {}),
    ("Reserved", YEAR | {"LeaseContractLength": "3yr"}, "Hrs", "1.7", {}),
]
PLAIN = {"Instance Type": "g4dn.12xlarge", "vCPU": "48", "Memory": "192 GiB", "Tenancy": "Shared"}
PLAIN |= {"Operating System": "Linux", "Pre Installed S/W": "NA", "CapacityStatus": "Used"}
PLAIN |= {"MarketOption": "OnDemand", "Region Code": "us-east-1", "Location Type": "AWS Region"}


def aws_csv():
    out = io.StringIO('"FormatVersion","v1.0"\n"Disclaimer","A, b."\n"OfferCode","AmazonEC2"\n')
    out.seek(0, io.SEEK_END)
    columns = ["SKU", "TermType", "Unit", "PricePerUnit", "Currency", *YEAR, "PurchaseOption"]
    writer = csv.DictWriter(out, [*columns, *PLAIN], quoting=csv.QUOTE_ALL)
    writer.writeheader()
    for kind, terms, unit, price, product in AWS_PRICES:
        first = dict(zip(columns, ("S", kind, unit, price, "USD"), strict=False))
        writer.writerow(first | terms | PLAIN | product)
    return out.getvalue()


def aws_products():
    for sku, (kind, terms, unit, price, product) in enumerate(AWS_PRICES):
        named = {k.replace(" ", "").replace("/", ""): v for k, v in (PLAIN | product).items()}
        attributes = {key[0].lower() + key[1:]: value for key, value in named.items()}
        rates = {"r": {"unit": unit, "pricePerUnit": {"USD": price}}}
        term = {"t": {"priceDimensions": rates, "termAttributes": terms}}
        yield {"product": {"sku": str(sku), "attributes": attributes}, "terms": {kind: term}}


def aws_bulk_json():
    terms = {"OnDemand": {}, "Reserved": {}}
    for each in aws_products():
        for kind, term in each["terms"].items():
            terms[kind][each["product"]["sku"]] = term
    products = {each["product"]["sku"]: each["product"] for each in aws_products()}
    return json.dumps({"formatVersion": "v1.0", "products": products, "terms": terms}, indent=1)


def azure(next_page=None):
    """https://learn.microsoft.com/rest/api/cost-management/retail-prices/azure-retail-prices"""
    plain = {
        "armSkuName": "Standard_NC64as_T4_v3",
        "armRegionName": "eastus",
        "type": "Consumption",
    }
    plain |= {"currencyCode": "EUR", "unitOfMeasure": "1 Hour", "meterName": "NC64as T4 v3"}
    plain["productName"] = "Virtual Machines NCasT4 v3 Series"
    items = [
        {"retailPrice": 4.0},
        {"retailPrice": 7.0, "productName": "Virtual Machines NCasT4 v3 Series Windows"},
        {"retailPrice": 7.0, "productName": "Virtual Machines NCasT4 v3 Srs Win"},
        {"retailPrice": 3.0, "type": "DevTestConsumption"},
        {"retailPrice": 0.8, "meterName": "NC64as T4 v3 Low Priority"},
        {"retailPrice": 1.5, "meterName": "NC64as T4 v3 Spot"},
        {"retailPrice": 21900.0, "type": "Reservation", "reservationTerm": "1 Year"},
        {"retailPrice": 40000.0, "type": "Reservation", "reservationTerm": "3 Years"},
    ]
    reply = {"Items": [plain | each for each in items], "NextPageLink": next_page}
    return json.dumps(reply, indent=1)


@pytest.fixture
def saved(tmp_path):
    def write(*texts):
        paths = [tmp_path / f"prices-{n}" for n in range(len(texts))]
        for path, text in zip(paths, texts, strict=True):
            path.write_text(text)
        return [word for path in paths for word in ("--prices", str(path))]

    return write


def machine(name="n0", kind="g4dn.12xlarge", region="us-east-1", cards=4, model="Tesla-T4", **more):
    labels = {fleets.TYPE: kind, REGION: region, f"{GPU}.product": model, **more}
    return node({GPU: cards, "cpu": 48, "memory": "192Gi", "pods": 110}, labels, name=name)


def replica(name="web-0", host="n0"):
    return fleets.owned(pod(name, {GPU: 1}, nodeName=host))


def costs(*flags, objects):
    found = plan(*flags, objects=objects)["plan"]["hourlyCost"]
    return found["now"], found["planned"]


@pytest.mark.parametrize(
    ("text", "kind", "region", "others"),
    [
        (SKYPILOT_AWS, "g4dn.12xlarge", "us-east-1", None),
        (aws_csv(), "g4dn.12xlarge", "us-east-1", {"reserved": 2.5}),
        (aws_bulk_json(), "g4dn.12xlarge", "us-east-1", {"reserved": 2.5}),
        (
            json.dumps({"PriceList": list(map(json.dumps, aws_products()))}, indent=1),
            *("g4dn.12xlarge", "us-east-1", {"reserved": 2.5}),
        ),
        (azure(), "Standard_NC64as_T4_v3", "eastus", {"reserved": 2.5, "spot": 1.5}),
        (f"// saved today\n{azure()}", "Standard_NC64as_T4_v3", "eastus", None),
        ("```csv\ntype,hourly\nbig,4\n```\n", "big", "us", {}),
        (OPENCOST, "any", "here", None),
        (COMPARISON, "g4dn.12xlarge", "us-east-1", {"reserved": 2.5}),
        ('type,monthly\ng4dn.12xlarge,"$2,920.00"\n', "g4dn.12xlarge", "us-east-1", {}),
        ("type,region,hourly\nbig,eu,5\nbig,us,4\n", "big", "us", {}),
    ],
    ids=lambda value: str(value)[:12],
)
def test_each_list_gives_a_linux_nodes_price_in_its_region(text, kind, region, others, saved):
    flags = saved(text)
    assert costs(*flags, objects=[machine(kind=kind, region=region), replica()])[0] == 4
    rows = read_prices(flags[1:]).rows
    found = {r.capacity_type: r.hourly for r in rows if r.capacity_type not in ("", "on-demand")}
    assert others is None or found == others


def test_a_catalogs_types_are_on_offer_under_the_rules_for_a_safe_move(saved):
    objects, flags = [machine(), replica()], saved(SKYPILOT_AWS)
    report = plan(*flags, objects=objects)
    assert [(each["type"], each["hourly"]) for each in report["plan"]["add"]] == [
        ("g4dn.xlarge", 0.5)
    ]
    further = {each["allow"]: each["hourlySaving"] for each in report["plan"]["further"]}
    assert (further, report["warnings"]) == ({"spot": 0.3, "model": 0.2}, [])


@pytest.mark.parametrize(
    ("kind", "cards", "model", "hourly"),
    [
        ("n1-standard-16", 1, "Tesla-T4", 1.11),
        ("n1-standard-16", 4, "Tesla-T4", 2.16),
        ("a2-highgpu-1g", 1, "NVIDIA-A100-SXM4-40GB", 3.75),
    ],
)
def test_googles_cards_come_on_top_of_their_host(kind, cards, model, hourly, saved):
    objects = [machine(kind=kind, region="us-central1", cards=cards, model=model), replica()]
    assert costs(*saved(SKYPILOT_GCP), objects=objects)[0] == hourly


def test_ones_own_row_counts_before_a_catalogs(saved):
    flags = saved(SKYPILOT_AWS, "type,hourly\ng4dn.12xlarge,$3.20\n")
    assert costs(*flags, objects=[machine(), replica()]) == (3.2, 0.5)


def test_one_page_of_several_is_told(saved):
    assert "one page of several" in read_prices(saved(azure("page-2"))[1:]).warnings[0]


def test_a_region_that_the_list_lacks_is_an_error(saved):
    result = run("plan", "-", *saved(SKYPILOT_AWS), stdin=as_stdin([machine(region="sa-east-1")]))
    assert (result.exit_code, "g4dn.12xlarge in sa-east-1" in result.stderr) == (2, True)


def test_a_list_past_the_limit_is_refused_unread(tmp_path):
    with (path := tmp_path / "index.csv").open("wb") as file:
        file.truncate(2**29 + 1)
    with pytest.raises(InputError, match="limit of 512 MiB"):
        read_prices([str(path)])


COMMITTED = """\
type,capacity_type,hourly,committed_nodes,until
g4dn.12xlarge,on-demand,4,,
g4dn.12xlarge,reserved,2.5,{},2027-06-30
"""


@pytest.mark.parametrize(
    ("day", "committed", "expected"),
    [("2027-06-01", 2, (9, 5)), ("2027-06-01", 4, (10, 10)), ("2027-07-01", 2, (12, 4))],
)
def test_a_commitment_is_paid_for_until_it_ends(day, committed, expected, saved):
    objects = [*(machine(f"n{n}") for n in range(3)), replica(host="n2")]
    with freeze_time(day):
        assert costs(*saved(COMMITTED.format(committed)), objects=objects) == expected


@pytest.mark.parametrize("kind", ["reserved", "owned"])
def test_a_node_that_is_paid_for_is_filled_first_and_never_bought(kind, saved):
    flags = saved(f"type,capacity_type,hourly\ng4dn.12xlarge,,4\ng4dn.12xlarge,{kind},1\n")
    objects = [machine("paid", **{"gpuctl.io/capacity-type": kind}), machine(), replica()]
    found = plan(*flags, objects=objects)["plan"]
    assert (found["remove"], found["moves"][0]["to"]["node"]) == (["n0"], "paid")
    waiting = [fleets.owned(pod(f"w{n}", {GPU: 4})) for n in range(3)]
    assert costs(*flags, objects=[objects[0], *waiting]) == (1, 9)


@pytest.mark.parametrize("day", ["30.06.2027", "6/30/2027", "30 Jun 2027", "June 30, 2027"])
def test_a_commitments_end_as_people_write_it(day, saved):
    text = COMMITTED.format(1).replace("2027-06-30", f'"{day}"')
    assert read_prices(saved(text)[1:]).rows[1].until.isoformat() == "2027-06-30"


def test_two_clusters_share_one_commitment(saved, tmp_path):
    flags = saved(COMMITTED.format(1))
    for name in "ab":
        (tmp_path / name).write_text(as_stdin([machine(), replica()]))
        flags += ["--cluster", f"{name}={tmp_path / name}"]
    with freeze_time("2027-06-01"):
        assert costs(*flags, objects=None) == (6.5, 6.5)
