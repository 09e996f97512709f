"""A server of the standard library that runs on a thread of its own."""

import threading


class Serving:
    """Mix it in before the server's class. It serves for the length of a `with` block."""

    daemon_threads = True
    request_queue_size = 128

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()
