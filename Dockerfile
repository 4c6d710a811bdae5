# One image for amd64 and arm64. It holds no vendor software: the host's own CLIs run through --host-root.
# The base needs python3 (3.11 or later, with venv and pip), libstdc++ and chroot.
ARG BASE_IMAGE=docker.io/library/python:3.13-slim

FROM ${BASE_IMAGE} AS build
WORKDIR /src
COPY requirements/ requirements/
RUN python3 -m venv /build && /build/bin/pip install --no-cache-dir --require-hashes -r requirements/build.txt \
 && python3 -m venv --without-pip /opt/hami-plugin \
 && /build/bin/pip --python /opt/hami-plugin install --no-cache-dir --no-compile --require-hashes -r requirements/runtime.txt
COPY pyproject.toml README.md LICENSE ./
COPY hami_plugin/ hami_plugin/
# The demo proves the install, and leaves bytecode for just the modules that the daemon loads.
RUN /build/bin/pip wheel --no-cache-dir --no-deps --no-build-isolation -w /wheels . \
 && /build/bin/pip --python /opt/hami-plugin install --no-cache-dir --no-deps /wheels/*.whl \
 && env -u PYTHONDONTWRITEBYTECODE /opt/hami-plugin/bin/hami-plugin demo

FROM ${BASE_IMAGE}
COPY --from=build /opt/hami-plugin /opt/hami-plugin
ENV PATH=/opt/hami-plugin/bin:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin
ENTRYPOINT ["hami-plugin"]
CMD ["run"]
