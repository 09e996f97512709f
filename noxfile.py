"""`nox` runs the checks and the tests. `nox --list` shows the other sessions."""

import argparse
import os
import re
import secrets
import shutil
import tempfile
from pathlib import Path

import nox

nox.options.sessions = ["lint", "docs", "environments", "conformance(short)", "tests"]
nox.options.default_venv_backend = "venv"
nox.options.reuse_venv = "yes"

PROJECT = nox.project.load_toml("pyproject.toml")
# The shells that placeholders are tested in, each with its Debian package.
SHELLS = {"busybox": "busybox-static", "ksh93": "ksh93u+m", "mksh": "mksh", "zsh": "zsh"}
BROWSERS = ("chromium", "chromium-browser", "google-chrome")
CONDA_CREATE = ("micromamba", "create", "--quiet", "--yes", "--override-channels", "--channel=conda-forge")
ON_EVERY_CORE = ("--numprocesses=auto", "--dist=worksteal")
OLDEST, *BETWEEN, NEWEST = nox.project.python_versions(PROJECT)
EXTRAS = ("azure", "flyte", "gcs", "joblib", "postgres", "tables")
# flytekit stops at Python 3.12, so later versions leave these tests out.
NEED_FLYTEKIT = [
    "tests/cli/test_agent_runs.py",
    "tests/cli/test_retry_elsewhere.py",
    "tests/controller/test_agent_maps.py",
    "tests/executors/agents/test_executor.py",
    "tests/executors/agents/test_registry.py",
    "tests/flyte",
    "tests/hosting/places/test_finished_maps.py::test_on_agents",
]
ON_THE_IMAGE = [
    "tests/cli/test_pods.py::test_a_map_over_40_files_equals_the_local_run",
    "tests/controller/test_on_cluster.py::test_the_sample_document_is_staged_applied_and_succeeds",
    "tests/functions/remote/test_parcels.py::test_a_killed_caller_and_a_deleted_pod",
]
SHORT_SET = [
    "tests/cli/test_run.py",
    "tests/functions/test_docstring_examples.py",
    "tests/functions/test_mapping.py",
    "tests/functions/test_scripts.py",
    "tests/test_docs.py::test_console_examples_print_what_they_show[README.md]",
    "tests/test_docs.py::test_python_examples_run[README.md]",
]
# Each orchestrator, with the integrations that share the most dependencies with arraynode.
HOSTS = {
    "apache-airflow": ["apache-airflow-providers-cncf-kubernetes", "apache-airflow-providers-amazon[s3fs]"],
    "dagster": ["dagster-k8s", "dagster-aws"],
    "prefect": ["prefect-kubernetes", "prefect-aws"],
    "temporalio": [],
}


def uv_pip(session: nox.Session, *arguments: str) -> None:
    """uv takes seconds where pip takes a minute, and the sessions share what it has unpacked."""
    # Many images set this. Each of the processes that tests start would then compile all that it imports.
    session.env["PYTHONDONTWRITEBYTECODE"] = None
    if not Path(session.bin, "uv").exists():
        session.install("--quiet", "uv")
    session.run_install("uv", "pip", "--quiet", *arguments)


def install(session: nox.Session, *groups: str) -> None:
    uv_pip(session, "install", f"--editable=.[{','.join(EXTRAS)}]", *(f"--group={group}" for group in groups))


def provide(session: nox.Session, packages: dict[str, str]) -> None:
    """Unpack the missing programs into the session's environment, and install nothing on the machine."""
    programs = Path(session.bin).absolute()
    missing = [name for name in packages if not shutil.which(name) and not (programs / name).exists()]
    if not missing:
        return
    if not shutil.which("apt-get") or os.geteuid() != 0:
        tell = session.error if os.environ.get("CI") == "true" else session.warn
        tell(f"Not installed, so not tested: {', '.join(missing)}")
        return
    unpack(session, unpacked := programs.parent / "debian", *(packages[name] for name in missing))
    for name in missing:
        (programs / name).symlink_to(next(unpacked.glob(f"**/bin/{name}")))


def provide_from_conda(session: nox.Session, program: str, package: str) -> None:
    """Put a missing program from conda-forge into the session's environment."""
    link = Path(session.bin, program).absolute()
    if shutil.which(program) or link.exists():
        return
    if not shutil.which("micromamba"):
        tell = session.error if os.environ.get("CI") == "true" else session.warn
        tell(f"Not installed, so not tested: {program}")
        return
    prefix = link.parents[1] / package
    session.run(*CONDA_CREATE, f"--prefix={prefix}", package, external=True)
    link.symlink_to(prefix / "bin" / program)


def unpack(session: nox.Session, folder: Path, *packages: str) -> None:
    folder.mkdir(exist_ok=True)
    apt = ["apt-get", "-qq", "-o", "APT::Sandbox::User=root"]
    with session.chdir(folder):
        if os.geteuid() == 0:
            session.run(*apt, "update", external=True)
        session.run(*apt, "download", *packages, external=True)
        for package in folder.glob("*.deb"):
            session.run("dpkg", "--extract", package.name, ".", external=True)


def provide_cpythons_tests(session: nox.Session) -> None:
    """Many builds of Python lack their tests. Debian's are then added to the package `test`."""

    def evaluate(expression: str) -> str:
        probe = f"import importlib.util, sysconfig; print({expression})"
        return str(session.run("python", "-c", probe, silent=True, log=False)).strip()

    if evaluate("importlib.util.find_spec('test.test_concurrent_futures')") != "None":
        return
    python = f"python{evaluate('sysconfig.get_python_version()')}"
    installed = Path(evaluate("sysconfig.get_path('purelib')"))
    unpack(session, installed / "debian", f"lib{python}-testsuite")
    tests = installed / "debian/usr/lib" / python / "test"
    (installed / "cpython_tests.pth").write_text(f"import test; test.__path__.append({str(tests)!r})\n")


def install_on_machine(session: nox.Session, *packages: str) -> None:
    """For the programs that need too many other files to be unpacked like a shell."""
    if not shutil.which("apt-get") or os.geteuid() != 0:
        tell = session.error if os.environ.get("CI") == "true" else session.warn
        tell(f"Not installed, so what needs it is not tested: {', '.join(packages)}")
        return
    session.run("apt-get", "-qq", "update", external=True)
    install = ["apt-get", "-qq", "install", "--yes", "--no-install-recommends", *packages]
    session.run(*install, env={"DEBIAN_FRONTEND": "noninteractive"}, external=True, silent=True)


def pytest_command(session: nox.Session) -> list[str]:
    probe = "import sys; print(sys.version_info >= (3, 13))"
    too_new = str(session.run("python", "-c", probe, silent=True, log=False)).strip() == "True"
    left_out = [f"--{'deselect' if '::' in path else 'ignore'}={path}" for path in NEED_FLYTEKIT]
    return ["pytest", *(left_out if too_new else [])]


def run_tests(session: nox.Session) -> None:
    provide(session, SHELLS)
    provide_from_conda(session, "temporal", "temporalio-cli")
    if not any(map(shutil.which, BROWSERS)):
        install_on_machine(session, "chromium")
    if not shutil.which("initdb") and not any(Path("/usr/lib/postgresql").glob("*/bin/initdb")):
        install_on_machine(session, "postgresql")
    pytest = pytest_command(session)
    if session.posargs:
        session.run(*pytest, *session.posargs)
        return
    # Many tests wait for processes or pods, so more of them run at once than two cores would take.
    for selection in ("not cluster", "cluster"):
        session.run(*pytest, "-m", selection, "--numprocesses=4", "--dist=worksteal")


@nox.session
def lint(session: nox.Session) -> None:
    """Check style, types and layers."""
    install(session, "lint")
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")
    session.run("mypy")
    session.run("lint-imports")


@nox.session
def docs(session: nox.Session) -> None:
    """Build the manual in build/manual. Any warning fails it."""
    # The source is read, and only the commands are imported, so arraynode's dependencies are left out.
    uv_pip(session, "install", "--group=docs")
    session.run("python", "-m", "mkdocs", "build", "--strict")


@nox.session
def tests(session: nox.Session) -> None:
    """Run the tests. Arguments after `--` go to pytest."""
    install(session, "test")
    run_tests(session)


@nox.session
@nox.parametrize("selection", ["not slow", ""], ids=["short", "all"])
def conformance(session: nox.Session, selection: str) -> None:
    """Run CPython's tests of executors on `Pool`, and joblib's on our backend. Arguments go to pytest."""
    install(session, "test")
    provide_cpythons_tests(session)
    # Each adapter patches its library for good, so it has processes of its own. Most of the tests sleep.
    for adapter in "cpython_futures.py", "joblib_parallel.py":
        flags = "--numprocesses=4", "--dist=worksteal", "-m", selection, *session.posargs
        session.run("pytest", f"tests/conformance/{adapter}", *flags)


@nox.session
def quick(session: nox.Session) -> None:
    """Run the tests that need no server and are not slow by nature. Arguments after `--` go to pytest."""
    install(session, "test")
    provide(session, SHELLS)
    session.run(
        *pytest_command(session),
        "-m",
        "not (cluster or postgres or slurm or slow)",
        *ON_EVERY_CORE,
        *session.posargs,
    )


@nox.session
@nox.parametrize("build", ["debian", OLDEST, NEWEST], ids=["debian", "oldest", "newest"])
def environments(session: nox.Session, build: str) -> None:
    """Follow the README on Debian's or conda-forge's Python, and run a short set of tests, not as root."""
    run_as_a_user(session, build)


@nox.session
@nox.parametrize("version", BETWEEN, ids=BETWEEN)
def between(session: nox.Session, version: str) -> None:
    """Do what `environments` does, on the Pythons between the oldest and the newest."""
    run_as_a_user(session, version)


def run_as_a_user(session: nox.Session, build: str) -> None:
    # Another user may have no access to this checkout, so all that the tests need is put in a scratch folder.
    with tempfile.TemporaryDirectory() as scratch:
        clone, path = Path(scratch, "clone"), f"{provide_python(session, build, scratch)}:{os.defpath}"
        listing = "git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"
        for name in filter(
            os.path.isfile, str(session.run(*listing, external=True, silent=True)).split("\0")
        ):
            (clone / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(name, clone / name)
        first_command = re.findall(r"^```sh\n(.+)$", Path("README.md").read_text(), re.MULTILINE)[0]
        with session.chdir(clone):
            # nox would put its own environment first on a PATH that is given to it.
            shell = "env", f"PATH={path}"
            session.run(
                *shell, "PIP_COMPILE=0", "sh", "-ec", f"python3 -VV && {first_command}", external=True
            )
            uv_pip(session, "install", "--python=.venv", "--link-mode=copy", "--group=short-set")
            user = []
            if os.geteuid() == 0:
                session.run("chown", "-hR", "nobody:", clone, external=True)
                os.chmod(scratch, 0o755)
                user = ["setpriv", "--reuid=nobody", "--regid=nogroup", "--clear-groups"]
            pytest = ".venv/bin/pytest", "-q", *ON_EVERY_CORE, f"--basetemp={clone}/tmp", *SHORT_SET
            session.run(*user, *shell, f"HOME={clone}", *pytest, external=True)


def provide_python(session: nox.Session, build: str, scratch: str) -> str:
    """Return the folder that holds the `python3` of Debian, or of that version from conda-forge."""
    if build == "debian":
        if not any(Path("/usr/lib").glob("python3*/ensurepip")):
            install_on_machine(session, "python3-venv")
        return "/usr/bin"
    if not shutil.which("micromamba"):
        (session.error if os.environ.get("CI") == "true" else session.skip)("micromamba is not installed")
    session.run(*CONDA_CREATE, f"--prefix={scratch}/conda", f"python={build}", external=True)
    return f"{scratch}/conda/bin"


@nox.session(venv_backend="micromamba")
@nox.parametrize("python,lowest", [(OLDEST, True), (NEWEST, False)], ids=["oldest", "newest"])
def versions(session: nox.Session, lowest: bool) -> None:
    """Run the tests on the oldest Python and dependencies, or the newest. Arguments go to pytest."""
    pins = Path(session.create_tmp(), "pins.txt")
    pins.unlink(missing_ok=True)  # uv would keep what is pinned there
    # Resolved apart from the test tools, which have no lower bounds and must not raise ours.
    resolution = "--resolution=lowest-direct" if lowest else "--resolution=highest"
    declared = "pyproject.toml", "--all-extras", "--no-deps"
    uv_pip(session, "compile", *declared, resolution, f"--output-file={pins}")
    uv_pip(session, "install", f"--editable=.[{','.join(EXTRAS)}]", "--group=test", f"--constraint={pins}")
    run_tests(session)


@nox.session
def hosts(session: nox.Session) -> None:
    """Check that arraynode resolves beside the newest release of each orchestrator."""
    wanted, resolved = (Path(session.create_tmp(), name) for name in ("wanted.txt", "resolved.txt"))

    def resolve(requirements: list[str], *beside: str) -> list[str]:
        resolved.unlink(missing_ok=True)  # uv would keep what is pinned there
        wanted.write_text("\n".join(requirements))
        uv_pip(session, "compile", str(wanted), *beside, f"--output-file={resolved}")
        return [line for line in resolved.read_text().splitlines() if line.startswith(tuple(HOSTS))]

    for host, integrations in HOSTS.items():
        for requirements in [host], [host, *integrations]:
            # Without pins, the resolver would make room by taking an older release of the orchestrator.
            resolve([*requirements, *resolve(requirements)], "pyproject.toml", "--all-extras")


@nox.session
def airflow(session: nox.Session) -> None:
    """Run the example of an operator on the newest Airflow. Arguments after `--` go to pytest."""
    uv_pip(session, "install", "--upgrade", "--editable=.", "--group=airflow")
    session.run("pytest", "tests/orchestrators/on_airflow.py", *session.posargs)


@nox.session
@nox.parametrize("source", ["wheel", "git"], ids=["wheel", "git"])
def release(session: nox.Session, source: str) -> None:
    """Run the README's example in a fresh environment, without the extra and then with it."""
    session.notify("hosts")
    session.notify("airflow")
    session.notify("image")
    with tempfile.TemporaryDirectory() as scratch:
        # Older pips refuse a URL with no host.
        url = "git+" + Path.cwd().as_uri().replace("file://", "file://localhost")
        if source == "wheel":
            session.run("pip", "wheel", "--quiet", "--no-deps", "--wheel-dir", scratch, ".")
            url = next(Path(scratch).glob("*.whl")).as_uri()
        example = Path("tests/readme.py").absolute()
        programs = Path(scratch, "venv/bin")
        session.run("python", "-m", "venv", "--without-pip", programs.parent)
        python = str(programs / "python")
        with session.chdir(scratch):
            for name, module in ("arraynode", "copilot.cli"), ("arraynode[flyte]", "arraynode.flyte"):
                session.run(
                    "pip", "--python", python, "install", "--quiet", "--no-compile", f"{name} @ {url}"
                )
                session.run(python, "-c", f"import {module}", external=True)
                path = f"{programs}{os.pathsep}{os.defpath}"
                session.run(python, "-I", example, env={"PATH": path}, external=True)


@nox.session
def image(session: nox.Session) -> None:
    """Build copilot/Dockerfile with buildah, and run a map from each surface on that image."""
    session.run("tests/cluster/testcluster", "check", external=True)
    install(session, "test")
    if missing := [name for name in ("buildah", "debootstrap") if not shutil.which(name)]:
        install_on_machine(session, *missing)
    with tempfile.TemporaryDirectory() as scratch:
        archive = f"{scratch}/image.tar"
        session.run("tests/cluster/build-dockerfile", archive, external=True)
        session.run("pytest", *ON_THE_IMAGE, env={"ARRAYNODE_TEST_IMAGE": archive})


@nox.session
def benchmarks(session: nox.Session) -> None:
    """Time arraynode beside its peers. After `--`: [NAME...] [--rounds N]."""
    install(session, "benchmarks")
    provide(session, {"parallel": "parallel"})
    session.run("python", "-m", "tests.benchmarks", *session.posargs)


@nox.session
def plot(session: nox.Session) -> None:
    """Draw the plot of docs/internals/performance.md again."""
    install(session, "benchmarks")
    session.run("python", "-m", "tests.benchmarks.plot")


@nox.session
def scale(session: nox.Session) -> None:
    """Give the controller 1,000,000 items, and 200 maps at once. After `--`: huge-map or small-maps."""
    install(session)
    session.run("python", "-m", "tests.benchmarks.scale", *session.posargs)


@nox.session
def soak(session: nox.Session) -> None:
    """Run maps under a random mix of faults. After `--`: [MINUTES] [--seed N] [--faults RE]."""
    parser = argparse.ArgumentParser("nox -s soak --")
    parser.add_argument("minutes", nargs="?", type=float, default=20)
    parser.add_argument("--seed", type=int, default=secrets.randbelow(1_000_000))
    parser.add_argument("--faults", default="")
    settings = {
        f"SOAK_{name.upper()}": str(value) for name, value in vars(parser.parse_args(session.posargs)).items()
    }
    install(session, "test")
    flags = "--capture=no", "--tb=short", f"--basetemp={session.create_tmp()}/logs"
    # With CI set, a machine that has no cluster fails the test and does not skip it.
    session.run("pytest", *flags, "tests/soak/test_under_faults.py", env=settings | {"CI": "true"})


@nox.session
def simulate(session: nox.Session) -> None:
    """Run 100,000 fault schedules of each kind. After `--`: COUNT [--first SEED] [--on KIND] [--verbose]."""
    install(session, "simulation")
    session.run("python", "-m", "tests.simulation.schedules", *(session.posargs or ["100000"]))
