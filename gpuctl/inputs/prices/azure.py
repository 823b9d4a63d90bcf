"""Virtual machines in a reply of Azure's Retail Prices API.

https://learn.microsoft.com/rest/api/cost-management/retail-prices/azure-retail-prices
"""

import re
from collections.abc import Iterable

from msgspec import Struct

from gpuctl.inputs.prices import amounts
from gpuctl.inputs.prices.model import HOURS_A_YEAR, Hardware, PriceList, Row
from gpuctl.objects.capacity import ON_DEMAND, RESERVED, SPOT

# The reply has no sizes. A name has the CPUs, and each family has at least so many GiB for each.
_GIB_A_CPU = (
    (r"standard_nc(\d+)as_t4_v3", 6.8),
    (r"standard_nc(\d+)r?s_v[23]", 18.6),
    (r"standard_nc(\d+)ads_a100_v4", 9.1),
    (r"standard_nc(\d+)adi?s_h100_v5", 8),
    (r"standard_nd(\d+)rs_v2", 16.8),
    (r"standard_nd(\d+)asr(?:_a100)?_v4", 9.3),
    (r"standard_nd(\d+)(?:amsr_a100_v4|isr?_h[12]00_v5)", 19),
    (r"standard_nv(\d+)adm?s_a10_v5", 12.2),
)


class Item(Struct, rename="camel"):
    retail_price: float
    arm_sku_name: str = ""
    arm_region_name: str = ""
    currency_code: str = ""
    type: str = "Consumption"
    reservation_term: str = ""
    unit_of_measure: str = "1 Hour"
    product_name: str = ""
    meter_name: str = ""
    sku_name: str = ""
    service_name: str = "Virtual Machines"
    effective_start_date: str = ""


def read(items: Iterable[Item], label: str) -> PriceList:
    """Of a meter's prices, the one that began last counts."""
    rows, signs = dict[tuple[str, str, str], Row](), set[str]()
    for item in sorted(items, key=lambda each: each.effective_start_date):
        place = f"{label}, {item.arm_sku_name}"
        if (capacity_type := _capacity_type(item)) and amounts.number_in(item.retail_price, place):
            # A reservation's price is for its whole term, although its unit says "1 Hour".
            hours = HOURS_A_YEAR if capacity_type == RESERVED else 1
            signs.add(amounts.sign_of(item.currency_code))
            rows[item.arm_sku_name, item.arm_region_name, capacity_type] = Row(
                type=item.arm_sku_name,
                hourly=item.retail_price / hours,
                capacity_type=capacity_type,
                region=item.arm_region_name.casefold(),
                hardware=_hardware(item.arm_sku_name),
                listed=True,
                place=place,
            )
    return PriceList(label, amounts.one_currency(signs, label), list(rows.values()))


def _capacity_type(item: Item) -> str | None:
    """None for a price that no Linux node pays."""
    meter = f"{item.meter_name} {item.sku_name}"
    if (
        item.service_name != "Virtual Machines"
        or not item.arm_sku_name
        or item.unit_of_measure != "1 Hour"
        or re.search(r"\bWin(dows)?\b|Cloud ?Services|Dedicated ?Host", item.product_name)
        or "Low Priority" in meter
    ):
        return None
    if item.type == "Reservation":
        return RESERVED if item.reservation_term == "1 Year" else None
    if item.type == "Consumption":
        return SPOT if "Spot" in meter else ON_DEMAND
    return None


def _hardware(name: str) -> Hardware | None:
    for pattern, gib in _GIB_A_CPU:
        if (found := re.fullmatch(pattern, name.casefold())) and len(found[1]) < 5:
            return Hardware(int(found[1]), int(found[1]) * gib)
    return None
