# An OpenTelemetry Collector that forwards to threadledger without sampling or dropping. See docs/pipelines.md.
#
#   THREADLEDGER_URL=https://threadledger.example.com:4318 THREADLEDGER_API_KEY=tlk_... \
#     otelcol-contrib --config examples/otel-collector.yaml

extensions:
  file_storage:
    # The queue stores unredacted spans, including secrets.
    directory: ${env:OTELCOL_QUEUE_DIR:-/var/lib/otelcol/threadledger}
    create_directory: true
    directory_permissions: "0700"
    fsync: true

receivers:
  otlp:
    protocols:
      # Both size limits equal threadledger's. The defaults would refuse some requests with inline images.
      grpc:
        endpoint: localhost:4317
        max_recv_msg_size_mib: 64
      http:
        endpoint: localhost:4318
        max_request_body_size: 67108864

exporters:
  otlp_http/threadledger:
    endpoint: ${env:THREADLEDGER_URL}
    headers:
      authorization: Bearer ${env:THREADLEDGER_API_KEY}
    timeout: 60s
    retry_on_failure:
      max_elapsed_time: 0s # retry indefinitely; the default drops a request after five minutes
    sending_queue:
      storage: file_storage # a request is acknowledged after it is synced to this queue
      queue_size: 100000 # requests
      block_on_overflow: true

service:
  extensions: [file_storage]
  # No processors. `batch` acknowledges before data is persisted, and a sampler or a filter makes totals incorrect.
  pipelines:
    traces:
      receivers: [otlp]
      exporters: [otlp_http/threadledger]
    logs: # checkpoints, human decisions and some instrumentations' messages are log records
      receivers: [otlp]
      exporters: [otlp_http/threadledger]
