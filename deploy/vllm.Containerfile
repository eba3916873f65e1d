# vLLM with the plugin. From the checkout's root: docker build --file deploy/vllm.Containerfile --tag IMAGE .
ARG BASE=vllm/vllm-openai:v0.36.0
FROM ${BASE}

COPY . /opt/dspark/source
RUN python3 -m pip install --no-cache-dir /opt/dspark/source/plugin && rm -r /opt/dspark/source
