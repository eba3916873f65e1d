# One host with two cards: vLLM on the first, and the sidecar on the second.
#
#   MODEL=TARGET CHECKPOINT=DRAFTER docker compose --file deploy/compose.yaml up --build
#
# Taps go through a socket file that only these two containers have, so no drafting port is open.
name: dspark

services:
  sidecar:
    build: {context: .., dockerfile: deploy/Containerfile}
    command:
      - serve
      - ${CHECKPOINT:?give a hub id, a folder under /models, or demo}
      - --device=cuda
      - --slots=${SEQUENCES:-16}
      - --bind=ipc:///run/dspark/socket
      - --metrics=0.0.0.0:9599
    environment: [HF_TOKEN]
    ports: ["127.0.0.1:9599:9599"]
    volumes:
      - socket:/run/dspark
      - sidecar-cache:/cache
      - ${MODELS:-models}:/models:ro
    # Triton loads what it has compiled there.
    tmpfs: ["/tmp:exec"]
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    restart: unless-stopped
    stop_grace_period: 30s
    healthcheck:
      test: [CMD, python3, -c, "import urllib.request as u; u.urlopen('http://127.0.0.1:9599/readyz')"]
      interval: 10s
      start_period: 30m
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, device_ids: ["${SIDECAR_CARD:-1}"], capabilities: [gpu]}]

  vllm:
    build: {context: .., dockerfile: deploy/vllm.Containerfile}
    entrypoint: [vllm, serve]
    command:
      - ${MODEL:?give a hub id, or a folder under /models}
      - --max-num-seqs=${SEQUENCES:-16}
      - --speculative-config
      - >-
        {"method": "dspark_sidecar", "speculator_options":
        {"endpoint": "ipc:///run/dspark/socket", "startup_timeout": 600, "metrics": "0.0.0.0:9400"}}
    environment: [HF_TOKEN]
    ports: ["127.0.0.1:8000:8000", "127.0.0.1:9400:9400"]
    volumes:
      - socket:/run/dspark
      - vllm-cache:/root/.cache
      - ${MODELS:-models}:/models:ro
    shm_size: 8g
    restart: unless-stopped
    # Started, not healthy: with a saved handshake vLLM serves even if the sidecar never does.
    depends_on: [sidecar]
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, device_ids: ["${ENGINE_CARD:-0}"], capabilities: [gpu]}]

volumes:
  socket:
  sidecar-cache:
  vllm-cache:
  models:
