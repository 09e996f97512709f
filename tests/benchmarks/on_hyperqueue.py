"""Runs the given program once for each line of stdin, two at a time, on a HyperQueue of its own."""

import os
import sys

from hyperqueue import Job, LocalCluster
from hyperqueue.cluster import WorkerConfig

job = Job()
for line in sys.stdin.read().splitlines():
    job.program([sys.argv[1], line])
with LocalCluster(os.path.abspath("server"), WorkerConfig(cores=2)) as cluster:
    client = cluster.client()
    assert client.wait_for_jobs([client.submit(job)])
