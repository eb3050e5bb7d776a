# From the repository's root: docker build -f deploy/Dockerfile -t cohort .
# The wheels bring CUDA, and NVIDIA's container toolkit brings the driver.

FROM debian:12-slim AS build
WORKDIR /src
COPY requirements requirements
COPY tools/setup.sh tools/
RUN tools/setup.sh build
COPY . .
ARG CUDA_ARCHS="80-real;86-real;89-real;90-real;100-real;120"
RUN make build CUDA_ARCHS="$CUDA_ARCHS" \
    && cmake --install build --prefix /opt/cohort --component program --strip \
    && deploy/system_packages.sh /opt/cohort >/opt/cohort/share/cohort/system-packages.txt

FROM debian:12-slim
COPY --from=build /opt/cohort/share/cohort/system-packages.txt /src/requirements/runtime.txt /tmp/
# One copy of the wheels serves the program, torchrun and users' Python rewards.
RUN apt-get update \
    && xargs -a /tmp/system-packages.txt apt-get install -y --no-install-recommends ca-certificates python3-venv \
    && rm -rf /var/lib/apt/lists/* \
    && python3 -m venv /opt/venv \
    && /opt/venv/bin/pip install --no-cache-dir -r /tmp/runtime.txt
COPY --from=build /opt/cohort /opt/cohort
RUN ln -s /opt/venv/lib/python3.11/site-packages /opt/cohort/lib/cohort/wheels \
    && /opt/venv/bin/pip install --no-cache-dir /opt/cohort/share/cohort/python \
    && useradd --uid 10001 --create-home cohort \
    && install -d -o cohort -g cohort /srv/data /srv/state /srv/models \
    && /opt/cohort/bin/cohort --version
ENV PATH=/opt/cohort/bin:/opt/venv/bin:$PATH \
    HF_HOME=/srv/models \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 10001:10001
WORKDIR /srv/data
EXPOSE 7000 9400
ENTRYPOINT ["cohort"]
CMD ["--help"]
