# Gives the recordings verdicts, approvals and findings of many kinds.
name: golden
tools:
  lookup_order: {risk: low, side_effects: none, data_class: customer}
  send_email: {risk: medium, side_effects: irreversible, data_class: customer}
  issue_refund: {risk: high, side_effects: irreversible, data_class: financial}
rules:
  - {name: no-email, tools: send_email, effect: deny}
  - {name: refunds, tools: issue_refund, when: {amount: {above: 10}}, approval: {roles: finance}}
  - {name: no-claude, models: "claude-*", effect: deny}
budgets:
  - {name: small, per: thread, cost_usd: 0.01}
redaction:
  email: mask
