# One image for every role.
FROM python:3.11-slim

ENV PYTHONUNBUFFERED=1 PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1

# By far the largest layer, so it comes before the source and outlives changes to it.
# TORCH is `cpu`, or a CUDA build such as `cu130`, which brings its own CUDA libraries.
# Only torch itself comes from PyTorch's index. The second command adds what it depends on.
ARG TORCH=cpu
COPY constraints.txt /src/
RUN pip install -c /src/constraints.txt --no-deps torch \
        --index-url "https://download.pytorch.org/whl/${TORCH}" \
    && pip install -c /src/constraints.txt torch

ARG EXTRAS=all
COPY . /src
RUN pip install -c /src/constraints.txt "/src[${EXTRAS}]"

# A new volume takes its owner from the folder that it covers.
RUN useradd --create-home --uid 1000 qtroupe \
    && install -d -o qtroupe -g qtroupe /runs /workspace \
    && install -d -o qtroupe -g qtroupe -m 700 /keys
USER 1000:1000
WORKDIR /workspace
ENTRYPOINT ["qtroupe"]
