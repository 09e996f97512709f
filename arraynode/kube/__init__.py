"""Credentials, calls and watches of the Kubernetes API, for the executor and the controller alike."""
