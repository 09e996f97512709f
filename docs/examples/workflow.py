"""Many maps in one host: square each group of numbers, and add one to a group as soon as it is squared.

Kill it at any moment and start it again. It goes on from maps.db, and prints the same numbers.
"""

from arraynode import ArraySpec, Host, LocalExecutor, Task

GROUPS = {f"group-{n}": range(n * 10, n * 10 + 10) for n in range(12)}


def step(name, formula, numbers):
    script = "echo $(( " + formula + " )) > {{outputs.y}}"
    task = Task(command=["sh", "-c", script], inputs={"x": "int"}, outputs={"y": "int"})
    return ArraySpec(name=name, task=task, items={"x": numbers}, output_prefix=f"data/{name}")


def values(run):
    if (status := run.wait()).phase.name != "SUCCEEDED":
        raise SystemExit(f"{run.spec.name}: {status.reason}")
    return [result.outputs["y"] for result in run.results()]


with LocalExecutor() as executor, Host(executor, store="maps.db") as host:
    squaring = [host.submit(step(name, "{{x}} * {{x}}", numbers)) for name, numbers in GROUPS.items()]
    adding = {
        run.spec.name: host.submit(step(f"{run.spec.name}-plus-one", "{{x}} + 1", values(run)))
        for run in host.as_completed(squaring)
    }
    for name in GROUPS:
        print(name, *values(adding[name]))
