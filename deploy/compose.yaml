# A learner on GPU 0 and a worker on GPU 1, with Prometheus and Grafana:
#   export COHORT_TOKEN=$(openssl rand -hex 32) COHORT_DATA=/path/to/jobs
#   docker compose -f deploy/compose.yaml up --build
# Every port is published on loopback alone, so --insecure covers only Compose's own network.
name: cohort

x-cohort: &cohort
  # No `image`, so each service gets a tag of its own. Two builds of one tag can fail.
  build: {context: .., dockerfile: deploy/Dockerfile}
  restart: unless-stopped
  # A stopping learner saves a checkpoint.
  stop_grace_period: 40s
  shm_size: 2g
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  environment:
    COHORT_TOKEN: ${COHORT_TOKEN:?make one with openssl rand -hex 32}
    HF_TOKEN: ${HF_TOKEN:-}
  deploy:
    resources:
      reservations:
        devices: [{driver: nvidia, count: all, capabilities: [gpu]}]

services:
  learner:
    <<: *cohort
    command:
      - learner
      - --listen=0.0.0.0:7000
      - --http=0.0.0.0:9400
      - --advertise=learner
      - --state-dir=/srv/state
      - --data-root=/srv/data
      - --device=${COHORT_LEARNER_DEVICE:-cuda:0}
      - --insecure
    ports: ["127.0.0.1:7000:7000", "127.0.0.1:9400:9400"]
    volumes:
      - ${COHORT_DATA:?name a folder that user 10001 can write to}:/srv/data
      - state:/srv/state
      - models:/srv/models

  rollout:
    <<: *cohort
    command:
      - rollout
      - --learner=learner:7000
      - --http=0.0.0.0:9400
      - --device=${COHORT_ROLLOUT_DEVICE:-cuda:1}
      - --insecure
    volumes:
      - ${COHORT_DATA}:/srv/data:ro
      - models:/srv/models

  prometheus:
    image: prom/prometheus:v3.5.0
    restart: unless-stopped
    ports: ["127.0.0.1:9090:9090"]
    secrets: [token]
    volumes:
      - ./prometheus:/etc/prometheus:ro
      - prometheus:/prometheus

  grafana:
    image: grafana/grafana:12.1.0
    restart: unless-stopped
    ports: ["127.0.0.1:3000:3000"]
    environment:
      GF_SECURITY_ADMIN_PASSWORD: ${COHORT_TOKEN}
    volumes:
      - ./grafana/provisioning:/etc/grafana/provisioning:ro
      - ./grafana/dashboards:/etc/grafana/dashboards:ro

secrets:
  token: {environment: COHORT_TOKEN}

volumes:
  state:
  models:
  prometheus:
