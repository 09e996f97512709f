"""A user's script that calls `arraynode.map`. Its argument is JSON."""

import json
import sys
import time
from urllib.request import urlopen

import arraynode

receipts_url, items, options = json.loads(sys.argv[1])


def fetch_receipt(index, item):
    time.sleep(1)
    return urlopen(f"{receipts_url}/{index}/{item}").read().decode().strip()


print(json.dumps(arraynode.map(fetch_receipt, range(len(items)), items, **options)))
