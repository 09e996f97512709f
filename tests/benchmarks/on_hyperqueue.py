"""Runs the given program once for each line of stdin, on a HyperQueue of its own.

A second argument says how many run at once.
"""

import os
import sys

from hyperqueue import Job, LocalCluster
from hyperqueue.cluster import WorkerConfig

job = Job()
for line in sys.stdin.read().splitlines():
    job.program([sys.argv[1], line])
with LocalCluster(os.path.abspath("server"), WorkerConfig(cores=int(sys.argv[2]))) as cluster:
    client = cluster.client()
    assert client.wait_for_jobs([client.submit(job)])
