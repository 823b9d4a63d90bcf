# podman build -t gpuctl:0.2.0 -f Containerfile .
FROM python:3.11-slim-bookworm AS build
RUN apt-get update && apt-get install -y --no-install-recommends binutils
COPY pyproject.toml README.rst LICENSE /src/
COPY gpuctl /src/gpuctl
COPY packaging/executable.py /src/packaging/
RUN pip install /src pyinstaller && python /src/packaging/executable.py --unpacked /out

# NVIDIA's container runtime adds the driver's library, which needs glibc.
FROM debian:bookworm-slim
COPY --from=build /out/unpacked/gpuctl /opt/gpuctl
RUN ln -s /opt/gpuctl/gpuctl /usr/local/bin/gpuctl
USER 65532
ENTRYPOINT ["gpuctl"]
