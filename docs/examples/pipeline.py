"""Revenue by product, from files of sales: shard, map, filter, join, group and reduce.

It reads sales/*.csv, with lines of `product,units`, and prices.csv, with lines of `product,cents`. Kill it at
any moment, or mend a file, and start it again: it runs only what has no fresh result.
"""

from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from arraynode import ArraySpec, Host, LocalExecutor, Task

SHARD = Task(
    command=["sh", "-c", "mkdir -p {{outputs.shards}} && split -l 4 {{sales}} {{outputs.shards}}/"],
    inputs={"sales": "file"},
    outputs={"shards": "dir"},
)
LABEL = Task(command=["echo", "{{product}}", "{{cents}}"], inputs={"product": "str", "cents": "int"})


def parse(table: Path) -> list[dict]:
    rows = (line.split(",") for line in table.read_text().splitlines())
    return [{"product": product, "number": int(number)} for product, number in rows]


class Total(NamedTuple):
    product: str
    cents: int


def total(product: str, amounts: list[int]) -> Total:
    return Total(product, sum(amounts))


def report(lines: list[str]) -> str:
    return "\n".join(lines)


def flattened(parsed):
    for result in parsed.follow():
        if result.outputs is None:
            raise ValueError(f"{result.inputs['table']} was not parsed: {result.error}")
        yield from result.outputs["result"]


def joined(sales, prices):
    cents = {price["product"]: price["number"] for price in prices}
    for sale in sales:
        yield sale["product"], sale["number"] * cents[sale["product"]]


def grouped(pairs):
    groups = defaultdict(list)
    for product, amount in pairs:
        groups[product].append(amount)
    yield from ({"product": product, "amounts": groups[product]} for product in sorted(groups))


def revenue(host):
    """The host has two executors: commands run on `here`, and functions on `pods`."""

    def submit(name, task, **fields):
        spec = ArraySpec(name=name, task=task, output_prefix=f"data/{name}", **fields)
        return host.submit(spec, executor="pods" if task.function else "here", refresh=True)

    folders = submit("shard", SHARD, items={"sales": sorted(map(str, Path("sales").glob("*.csv")))})
    shards = ({"table": path} for each in folders.outputs("shards") for path in sorted(Path(each).iterdir()))
    sales = submit("sales", Task.from_function(parse), items=shards)
    prices = submit("prices", Task.from_function(parse), items={"table": ["prices.csv"]})

    sold = (sale for sale in flattened(sales) if sale["number"] > 0)
    totals = submit("totals", Task.from_function(total), items=grouped(joined(sold, flattened(prices))))
    lines = submit("lines", LABEL, items={name: totals.outputs(name) for name in LABEL.inputs})
    last = submit("report", Task.from_function(report, constants={"lines": lines.outputs("stdout")}), size=1)
    (text,) = last.outputs("result")
    return text


if __name__ == "__main__":
    with (
        LocalExecutor() as here,
        LocalExecutor() as pods,
        Host({"here": here, "pods": pods}, "maps.db") as host,
    ):
        print(revenue(host))
