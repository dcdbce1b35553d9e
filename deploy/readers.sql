-- Two read-only roles for SQL clients (see docs/sql.md). This script is idempotent.
-- The views run with the invoker's privileges, so each role is also granted the columns that its views read.

CREATE ROLE IF NOT EXISTS threadledger_totals;
GRANT SELECT ON threadledger_views.* TO threadledger_totals;
GRANT SELECT ON threadledger.spans TO threadledger_totals;
GRANT SELECT ON threadledger.threads TO threadledger_totals;
GRANT SELECT ON threadledger.traces TO threadledger_totals;
GRANT SELECT ON threadledger.usage_hours TO threadledger_totals;
GRANT SELECT ON threadledger.findings TO threadledger_totals;
GRANT SELECT ON threadledger.health TO threadledger_totals;
GRANT SELECT(tenant, thread_id, opened, checkpoint_ns, checkpoint_id, parent_id, step, source, time, changed, size, nodes,
    state, branch, abandoned, cost_usd) ON threadledger.checkpoints TO threadledger_totals;
GRANT SELECT(tenant, thread_id, opened, approval_id, source, state, decision, tool, tool_call_id, requested, decided,
    expires, estimated, policy_version, policy_rule, quorum, required_roles, checkpoint_ns, checkpoint_id, trace_id,
    span_id, matched_by, decided_by, edited) ON threadledger.approvals TO threadledger_totals;
GRANT SELECT(tenant, thread_id, opened, time, trace_id, span_id, redacted, repeat)
    ON threadledger.events TO threadledger_totals;

CREATE ROLE IF NOT EXISTS threadledger_content;
GRANT SELECT ON threadledger_content.* TO threadledger_content;
-- The salt columns are excluded: a salt would let a user brute-force an erased part from its hash.
GRANT SELECT(tenant, log_id, seq, received, kind, trace_id, span_id, parent_span_id, name, start, end, span_kind, status,
    source, envelope, content, personal) ON threadledger.records TO threadledger_content;
GRANT SELECT(tenant, log_id, seq, position, kind, repeat) ON threadledger.events TO threadledger_content;
GRANT SELECT(tenant, thread_id, opened, approval_id, approvers, roles, comment, arguments, edited_tool,
    edited_arguments, write, original_write, decisions) ON threadledger.approvals TO threadledger_content;

-- Without a permissive policy, some servers return no rows to other users once any row policy exists.
CREATE ROW POLICY IF NOT EXISTS everything ON threadledger.* USING 1 TO ALL;
-- Records of kind 3 are internal: API keys, votes and the audit log.
CREATE ROW POLICY IF NOT EXISTS telemetry_only ON threadledger.records
    USING kind != 3 AS RESTRICTIVE TO threadledger_content;
