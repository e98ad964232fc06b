# From the repository's root: docker build -f deploy/Dockerfile -t radixkv .
# For vLLM with the connector, add: --build-arg BASE=vllm/vllm-openai:v0.35.0
ARG BASE=python:3.12-slim
FROM ${BASE}
COPY pyproject.toml README.md LICENSE /src/
COPY radixkv /src/radixkv
# A named volume takes the owner of the folder that it is mounted on.
RUN python3 -m pip install --no-cache-dir '/src[events,s3,valkey]' \
    && install -d -o 1000 -g 1000 -m 700 /run/radixkv /var/lib/radixkv /home/radixkv
# The sidecar's sockets are for their owner alone, so an engine must be the same user.
USER 1000:1000
ENV HOME=/home/radixkv USER=radixkv
ENTRYPOINT ["radixkv"]
CMD ["sidecar", "--listen", "unix:/run/radixkv/kv.sock"]
