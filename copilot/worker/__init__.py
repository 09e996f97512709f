"""A worker: a job that takes its attempts from orders under the prefix, and runs them in its slots."""
