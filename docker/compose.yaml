# docs/docker.md explains the variables, which belong in docker/.env.
name: stepwatch

x-token: &token ${STEPWATCH_TOKEN:?set it to a long random text, for example in docker/.env}
x-public-url: &public-url ${STEPWATCH_PUBLIC_URL:-http://localhost:8501}

x-stepwatch: &stepwatch
  build:
    context: ..
    dockerfile: docker/Dockerfile
  init: true
  restart: unless-stopped
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

services:
  daemon:
    <<: *stepwatch
    # The home's files are named after the host, which must not change with each new container.
    hostname: daemon
    environment:
      STEPWATCH_TOKEN: *token
      STEPWATCH_PUBLIC_URL: *public-url
      STEPWATCH_DAEMON_WEBHOOK: ${STEPWATCH_DAEMON_WEBHOOK:-}
    ports: ["${PUBLISH_ON:-127.0.0.1}:8765:8765"]
    volumes: ["home:/data"]

  dashboard:
    <<: *stepwatch
    command: [stepwatch, dashboard, --host, 0.0.0.0, --port, "8501", --no-browser]
    environment:
      STEPWATCH_TOKEN: *token
      STEPWATCH_PUBLIC_URL: *public-url
      STEPWATCH_URL: http://daemon:8765
      STEPWATCH_HOME: /tmp/stepwatch
    ports: ["${PUBLISH_ON:-127.0.0.1}:8501:8501"]
    depends_on:
      daemon: {condition: service_healthy}
    healthcheck:
      test:
        - CMD
        - python
        - -c
        - import http.client as h; c = h.HTTPConnection('127.0.0.1', 8501); c.request('GET', '/_stcore/health');
          raise SystemExit(c.getresponse().status != 200)

  # Its port is not published, because it has no login and knows the runs' names.
  prometheus:
    profiles: [prometheus]
    image: prom/prometheus:v3.5.0
    restart: unless-stopped
    secrets: [stepwatch_token]
    volumes: ["./prometheus:/etc/prometheus:ro", "prometheus:/prometheus"]
    depends_on:
      daemon: {condition: service_healthy}
    healthcheck:
      test: [CMD, wget, -q, --spider, "http://127.0.0.1:9090/-/healthy"]

  grafana:
    profiles: [prometheus]
    image: grafana/grafana:12.1.0
    restart: unless-stopped
    environment:
      GF_SECURITY_ADMIN_PASSWORD: *token
      GF_ANALYTICS_REPORTING_ENABLED: "false"
    ports: ["${PUBLISH_ON:-127.0.0.1}:3000:3000"]
    volumes:
      - ./grafana/provisioning:/etc/grafana/provisioning:ro
      - ./grafana/dashboards:/etc/grafana/dashboards:ro
      - grafana:/var/lib/grafana
    depends_on: [prometheus]
    healthcheck:
      test: [CMD, wget, -q, --spider, "http://127.0.0.1:3000/api/health"]

  # Trains in the current folder. It reads its GPUs through NVML and reports them, so the daemon needs none.
  gpu:
    profiles: [gpu]
    build:
      context: ..
      dockerfile: docker/gpu.Dockerfile
      args: [TRAINING_IMAGE]
    init: true
    user: ${TRAINING_USER:-1000:1000}
    # DataLoader workers pass batches through shared memory, of which Docker gives 64 MB.
    shm_size: 8gb
    environment:
      STEPWATCH_TOKEN: *token
      STEPWATCH_URL: http://daemon:8765
      # Snapshots outlive the container, for `stepwatch replay`.
      STEPWATCH_HOME: /work/.stepwatch
      HOME: /tmp
      USER: ${USER:-trainer}
    volumes:
      - {type: bind, source: "${PWD:-.}", target: /work}
    depends_on:
      daemon: {condition: service_healthy}
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu, compute, utility]}

volumes:
  home:
  prometheus:
  grafana:

secrets:
  stepwatch_token:
    environment: STEPWATCH_TOKEN
