"""Many maps in one host: square each group of numbers, and add one to each as soon as it is squared.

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
    adding = {}
    for name, numbers in GROUPS.items():
        squaring = host.submit(step(name, "{{x}} * {{x}}", numbers))
        adding[name] = host.submit(step(f"{name}-plus-one", "{{x}} + 1", squaring.outputs("y")))
    for name, run in adding.items():
        print(name, *values(run))
