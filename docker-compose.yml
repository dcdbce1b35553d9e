# threadledger, ClickHouse and Grafana on one machine. See docs/compose.md.
name: threadledger

x-hardened: &hardened
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  logging: &logging
    driver: local

x-local-image: &local-image
  <<: *hardened
  build: .
  read_only: true
  tmpfs: [/tmp]

services:
  # Generates the passwords at the first start. Each service mounts only its own secrets volume.
  secrets:
    <<: *local-image
    entrypoint: [python, /opt/threadledger/deploy/make_secrets.py, /secrets]
    network_mode: none
    healthcheck: { disable: true }
    volumes:
      - clickhouse-secrets:/secrets/clickhouse
      - grafana-secrets:/secrets/grafana
      - threadledger-secrets:/secrets/threadledger

  clickhouse:
    image: clickhouse/clickhouse-server:26.8.34.13
    restart: unless-stopped
    logging: *logging
    depends_on:
      secrets: { condition: service_completed_successfully }
    environment:
      CLICKHOUSE_SKIP_USER_SETUP: "1" # the users are defined in users.d, which the image must not write to
    ulimits:
      nofile: { soft: 262144, hard: 262144 }
    volumes:
      - clickhouse-data:/var/lib/clickhouse
      - clickhouse-secrets:/etc/clickhouse-server/users.d:ro,nocopy
      - ./deploy/clickhouse-config.xml:/etc/clickhouse-server/config.d/threadledger.xml:ro
    healthcheck:
      test: [CMD, wget, --quiet, --spider, "http://127.0.0.1:8123/ping"]
      interval: 5s
      start_period: 120s
    stop_grace_period: 1m

  threadledger:
    <<: *local-image
    restart: unless-stopped
    depends_on:
      clickhouse: { condition: service_healthy }
    environment:
      THREADLEDGER_SECRETS: /secrets/threadledger
      THREADLEDGER_PUBLIC_URL: http://localhost:${THREADLEDGER_HTTP_PORT:-4318}
    ports:
      - 127.0.0.1:${THREADLEDGER_GRPC_PORT:-4317}:4317
      - 127.0.0.1:${THREADLEDGER_HTTP_PORT:-4318}:4318
    volumes:
      - threadledger-data:/var/lib/threadledger
      - threadledger-secrets:/secrets/threadledger
    stop_grace_period: 1m

  # Only this service mounts the trusted key and seals that `verify` stores, so the server cannot rewrite them.
  verify:
    <<: *local-image
    profiles: [verify]
    depends_on:
      threadledger: { condition: service_healthy }
    entrypoint:
      - sh
      - -c
      - THREADLEDGER_API_KEY=$$(cat /secrets/threadledger/reader.key) exec threadledger verify --url http://threadledger:4318 "$$@"
      - verify
    healthcheck: { disable: true }
    volumes:
      - threadledger-secrets:/secrets/threadledger:ro
      - verify-state:/var/lib/threadledger-state

  grafana:
    <<: *hardened
    image: grafana/grafana:13.1.3
    restart: unless-stopped
    depends_on:
      threadledger: { condition: service_healthy }
    environment:
      GF_PLUGINS_PREINSTALL_SYNC: grafana-clickhouse-datasource@4.20.0
      GF_SECURITY_ADMIN_PASSWORD__FILE: /secrets/admin-password
      GF_SECURITY_SECRET_KEY__FILE: /secrets/secret-key
      GF_SERVER_ROOT_URL: http://localhost:${GRAFANA_PORT:-3000}/
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/cost.json
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES: "false"
      GF_NEWS_NEWS_FEED_ENABLED: "false"
    ports:
      - 127.0.0.1:${GRAFANA_PORT:-3000}:3000
    volumes:
      - grafana-data:/var/lib/grafana
      - grafana-secrets:/secrets:ro,nocopy
      - ./dashboards/json:/etc/grafana/dashboards:ro
      - ./dashboards/provisioning/alerting:/etc/grafana/provisioning/alerting:ro
      - ./dashboards/provisioning/dashboards:/etc/grafana/provisioning/dashboards:ro
      - ./dashboards/provisioning/datasources:/etc/grafana/provisioning/datasources:ro
    healthcheck:
      test: [CMD, wget, -q, --spider, "http://127.0.0.1:3000/api/health"]
      interval: 15s
      start_period: 180s

  # Sends synthetic traffic to a separate tenant, `demo`.
  demo:
    <<: *local-image
    profiles: [demo]
    depends_on:
      threadledger: { condition: service_healthy }
    entrypoint:
      - sh
      - -c
      - THREADLEDGER_API_KEY=$$(cat /secrets/threadledger/demo.key) exec threadledger demo --url http://threadledger:4318 "$$@"
      - demo
    healthcheck: { disable: true }
    volumes:
      - threadledger-secrets:/secrets/threadledger:ro

volumes:
  clickhouse-data:
  clickhouse-secrets:
  grafana-data:
  grafana-secrets:
  threadledger-data:
  threadledger-secrets:
  verify-state:
