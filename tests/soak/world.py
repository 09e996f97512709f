"""What the soak's maps and faults share."""

import subprocess
import threading
import time

import attrs


class FailedCommand(AssertionError):
    pass


@attrs.define
class World:
    cluster: object
    api: object
    s3: object
    web: object
    """These three are `FaultyHttp`s. The last stands before the ledger's input files."""
    webhook: object
    ledger: object
    folder: object
    processes: dict = attrs.Factory(dict)
    """The latest process of each role."""
    expiries: dict = attrs.Factory(dict)
    """When each fault of a login ended."""
    is_over: threading.Event = attrs.Factory(threading.Event)
    began: float = attrs.Factory(time.monotonic)

    def say(self, text):
        print(f"{time.monotonic() - self.began:7.1f} {text}", flush=True)

    def had_expiry_since(self, moment):
        return any(end > moment for end in list(self.expiries.values()))

    def run(self, role, *argv):
        """Run a program, and again each time that it is killed. Return its stdout."""
        log = self.folder / f"{role}.log"
        while not self.is_over.is_set():
            with log.open("a") as stderr:
                process = subprocess.Popen(argv, cwd=self.folder, stdout=subprocess.PIPE, stderr=stderr)
            self.processes[role] = process
            stdout = process.communicate()[0].decode()
            if process.returncode == 0:
                return stdout
            if process.returncode != -9:
                break
        raise FailedCommand(f"{role} did not end well. {log} ends:\n{log.read_text()[-1500:]}")

    def describe(self):
        logs = [f"{log.name} ends:\n{log.read_text()[-600:]}" for log in self.folder.glob("*.log")]
        return "\n".join([self.cluster.kubectl("get", "pods,arraynodes"), *logs])

    def end(self):
        self.is_over.set()
        for process in list(self.processes.values()):
            process.kill()
