# A policy for a support fleet. Check it with `threadledger policy check examples/policy.yaml`.
name: support fleet

tools:
  lookup_order: {risk: low, side_effects: none, data_class: customer}
  "search_*": {risk: low, side_effects: none}
  update_address: {risk: medium, side_effects: idempotent, data_class: customer}
  send_email: {risk: medium, side_effects: irreversible, data_class: customer}
  issue_refund: {risk: high, side_effects: irreversible, data_class: financial}
  execute_sql: {risk: critical, side_effects: unknown, data_class: production}
  "deploy_*": {risk: critical, side_effects: reversible, data_class: production}

# The first matching rule determines the verdict.
rules:
  - name: no-destructive-sql
    tools: execute_sql
    when:
      query: {matches: '(?i)\b(drop|truncate)\s+table\b'}
    effect: deny

  - name: production-needs-a-security-lead
    data_class: production
    environments: production
    approval: {roles: security-lead, expires: 1h}

  - name: very-large-refunds
    tools: issue_refund
    when:
      amount: {above: 5000}
    approval: {roles: [finance], quorum: 2, expires: 2d}

  - name: large-refunds
    tools: issue_refund
    when:
      amount: {above: 500}
    approval: {roles: [finance, support-lead], expires: 4h}

  - name: research-only-reads
    agents: research
    side_effects: [idempotent, reversible, irreversible, unknown]
    effect: deny

  - name: reviewed-models
    models: ["gpt-4o*", "claude-*", "text-embedding-3-*"]
    effect: allow

  - name: no-other-models-in-production
    models: "*"
    environments: production
    effect: deny

budgets:
  - {name: one-conversation, per: thread, cost_usd: 2.50, tool_calls: 200}
  - {name: one-user-a-day, per: user, period: day, cost_usd: 20}

redaction:
  email: mask
  iban: redact

# Uncomment to require approval by two maintainers for every later change to this policy.
# changes: {roles: maintainer, quorum: 2}
