# One image for every role. On Linux, torch brings its own CUDA libraries, so it serves GPUs too.
FROM python:3.11-slim

ENV PYTHONUNBUFFERED=1 PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1

# By far the largest layer, so it comes before the source and outlives changes to it.
COPY constraints.txt /src/
RUN pip install -c /src/constraints.txt torch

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
