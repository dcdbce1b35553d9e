models:
  - model: gpt-4o              # a negotiated rate, from a date
    provider: openai
    from: 2026-03-01
    input: 2.00
    output: 8.00
  - model: "*"                 # a discount on the list
    provider: aws.bedrock
    discount: 15%
  - model: prod-chat           # a deployment name
    same_as: openai/gpt-4o
  - model: llama-3.3-70b*      # self-hosted
    input: 0.20
    output: 0.60
    tiers:
      - {above: 32000, input: 0.40}
tools:
  - {tool: web_search, per_call: 0.005}
  - {tool: "sandbox_*", per_second: 0.0001}
  - {tool: "*", per_call: 0}   # the others are free, rather than not priced
retrievals:
  - per_call: 0.0002
checkpoints:
  - per_write: 0.00001
run_time:
  - {service: support-agent, per_hour: 0.36}
