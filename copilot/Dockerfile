# The copilot's image. From the repository's root: docker build -f copilot/Dockerfile -t IMAGE .
# Add --build-arg EXTRAS=flyte for an image with the flyte extra.
# tests/cluster/copilot-image builds its like in seconds, for the tests: keep the two alike.

# Any Debian with Python 3.11 or later under /usr/local.
ARG BASE=python:3.11-slim-bookworm

FROM $BASE AS build
RUN apt-get update && apt-get install -y --no-install-recommends busybox-static
COPY pyproject.toml LICENSE README.md /src/
COPY arraynode /src/arraynode
COPY copilot /src/copilot
ARG EXTRAS=""
RUN pip install --no-cache-dir --no-compile --no-warn-script-location --root-user-action ignore \
    --root /staged --ignore-installed "/src${EXTRAS:+[$EXTRAS]}"

FROM $BASE
# Statically linked, so that a copy runs in any task's image.
COPY --from=build /bin/busybox /bin/busybox
COPY --from=build /staged/usr/local /usr/local
# The base image ships no bytecode and a pod cannot cache any, so every start would compile it afresh.
RUN python -m compileall -q -j 0 -x /tests/ --invalidation-mode unchecked-hash /usr/local/lib
# A number, because Kubernetes cannot check runAsNonRoot against a name.
USER 65532:65532
CMD ["arraynode-copilot", "--help"]
