# Reward models and API judges. The base needs Python 3.11 or later with venv, and libstdc++.
# The torch wheels bring CUDA with them, so the base need not.
ARG BASE_IMAGE=python:3.12-slim
FROM ${BASE_IMAGE}

ARG EXTRAS="models wandb"
ENV UV_PROJECT_ENVIRONMENT=/opt/engine UV_NO_CACHE=1 UV_COMPILE_BYTECODE=1 UV_PYTHON_DOWNLOADS=never
RUN python3 -m venv /opt/uv && /opt/uv/bin/pip install --no-cache-dir "uv>=0.13,<0.14"

# Dependencies first, so that a change to the source does not download them again.
WORKDIR /opt/source
COPY pyproject.toml uv.lock ./
RUN /opt/uv/bin/uv sync --frozen --no-dev --no-install-project \
    $(for extra in ${EXTRAS}; do echo "--extra ${extra}"; done)
COPY . .
RUN /opt/uv/bin/uv pip install --python /opt/engine --no-deps .

# No ENTRYPOINT: Beaker and other schedulers give the whole command.
ENV PATH=/opt/engine/bin:${PATH}
WORKDIR /project
CMD ["engine", "--help"]
